"""All that `lowering` does differently while it is recorded."""

import array
import builtins
import functools
import hashlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._export.native import axis
from sparse_dispatch._export.native.expressions import Unrecordable, expression, numbers
from sparse_dispatch._export.native.modes import item
from sparse_dispatch._export.native.path import current
from sparse_dispatch.lowering.kernels.build import Kernel, kernel_source
from sparse_dispatch.lowering.torch_internals import check, surely

Function = Callable[..., Any]
IMPLEMENTATIONS: dict[str, Function] = {}  # by the operator's name


class KernelRefused(RuntimeError):
    """Thrown by the package."""


def _define(schema: str, implementation: Function, *_: Any, **options: Any) -> Function:
    IMPLEMENTATIONS[schema.partition("(")[0]] = implementation
    return implementation


def _build(name: str, config: str, fields: int, returns: bool = False) -> Kernel:
    source = kernel_source(name, config, fields, returns)
    function = f"sd_{name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"

    def launch(*values: Any) -> Any:
        path = current.get()
        if len(values) != fields:
            raise Unrecordable(f"{name} has {fields} fields, but gets {len(values)}")
        path.kernels[function] = f"#define run {function}\n#define Config Config_{function}\n{source}"
        path.statuses.append(status := path.number(f"launch({function}, {numbers(values)})"))
        return status

    return launch


class _Array(list[Any]):
    """An `array.array("q")`."""

    def __init__(self, code: str, values: Iterable[Any] = ()) -> None:
        if code != "q":
            raise Unrecordable(f"it makes an array of type {code}")
        super().__init__(values)

    def frombytes(self, packed: bytes) -> None:
        self.extend(array.array("q", packed))

    def buffer_info(self) -> tuple[Any, int]:
        path = current.get()
        path.write(f"int64_t {(name := path.name('array'))}[] = {numbers(self or [0])};")
        return path.number(name, least=0), len(self)


class _IsInt(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int)

    def __call__(cls, x: Any = 0, *base: Any) -> Any:
        return item(x) if isinstance(x, Tensor) else int(x, *base)


def _without_branching(stock: Function, symbolic: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = list(args[0] if len(args) == 1 else args)
        if "key" in kwargs or not any(isinstance(x, torch.SymInt) for x in values):
            return stock(values, **kwargs)
        return functools.reduce(symbolic, values)

    return call


def _bit_length(x: Any) -> Any:
    if isinstance(x, int):
        return x.bit_length()
    path = current.get()
    return path.number(f"bit_length({expression(x)})", 0, path.in_example(x).bit_length())


def _arithmetic(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt):
        a, b = (int(x) if isinstance(x, bool) else x for x in (a, b))
    if name == "lshift" and isinstance(b, torch.SymInt):
        return a * 2**b
    return getattr(operator, name)(a, b)


def _index_dtype(largest: Any) -> torch.dtype:
    if surely(largest >= 2**31):
        return torch.int64
    check(largest < 2**31)
    return torch.int32


def _as_for_the_example(choose: Function) -> Function:
    """For a choice between ways that are all right. Each way that a package holds is one more to compile."""
    return lambda *args, **kwargs: choose(*map(current.get().in_example, args), **kwargs)


def _never_declining(group_entries: Function) -> Function:
    """The general way of grouping has hundreds of paths."""

    def call(coordinates: Any, sizes: Any, *rest: Any) -> Any:
        if (groups := group_entries(coordinates, sizes, *rest)) is None:
            raise KernelRefused(
                f"coalesce: an index is outside the shape {sizes}, or that is too large to sort"
            )
        return groups

    return call


def _returning(value: Any) -> Function:
    return lambda *args, **kwargs: value


def _uncached(function: Any = None, **options: Any) -> Any:
    """What one path has cached means nothing in another."""
    return function if callable(function) else _uncached


class _Forgetful(dict[Any, Any]):
    """For a table that outlives a call, and whose keys may hold symbols."""

    def get(self, key: Any, default: Any = None) -> Any:
        return default

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class Reference:
    """A module of reference kernels, as a launcher sees it. They do not follow a kernel that has failed."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if any(surely(status == 0) for status in current.get().statuses):
            raise KernelRefused(f"{name}: an index is out of range, or there is no memory")
        return getattr(self._module, name)


BUILTINS = vars(builtins) | {
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "int": _IsInt("int", (int,), {}),
    "min": _without_branching(min, torch.sym_min),
    "max": _without_branching(max, torch.sym_max),
    "bit_length": _bit_length,
    "arithmetic": _arithmetic,
}

# Of other packages.
ATTRIBUTES: dict[str, dict[str, Any]] = {
    "array": {"array": _Array},
    "functools": {"cache": _uncached, "lru_cache": _uncached},
    "torch": {"get_num_threads": lambda: current.get().number("thread_count()", 1, torch.get_num_threads())},
}

# For each module of `lowering`, what takes the place of some of its names.
REPLACED: dict[str, dict[str, Any]] = {
    "cost.zeros": {"percent": _returning("")},  # for `explain`
    "dtypes": {"index_dtype": _index_dtype},
    "torch_internals": {
        "has_plain_storage": _returning(True),
        "empty_on_cpu": lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype),
    },
    "kernels.axis": {"derived_from": axis.derived_from},
    "kernels.build": {"build": _build},
    "kernels.index_checks": {
        "checked_axis": axis.RecordedAxis,
        "checked_offsets": axis.checked_offsets,
        "ids_or_error": axis.ids_or_error,
    },
    "kernels.memory": {"note_gather": _returning(None), "_has_huge_pages": _returning(False)},
    "kernels.ownership": {
        "axis_of": axis.RecordedAxis,
        "notes_on": _returning(_Forgetful()),
        "owned_with": lambda axis, equal=None: axis.stored if equal is None else equal,
        "unobserved": lambda compute, device: compute(),
    },
    "kernels.cpu.hot": {"is_hot": _returning(True)},
    "kernels.cpu.scatter_product": {"suits_scattering": _returning(False)},  # it only saves Python's time
    "kernels.cpu.sparse_product": {"query": _returning(None)},  # likewise
    "kernels.reference.chunks": {"chunks": _returning([slice(None)])},
    "primitives.edge_program": {"_prepare": _returning(None)},
    "primitives.look_up": {"_prepared": _Forgetful()},
    "primitives.library": {"define": _define, "quickest": lambda operator, *_: operator},
}

# The same, as functions of what they replace.
WRAPPED: dict[str, dict[str, Function]] = {
    "kernels.cpu.group_entries": {"group_entries": _never_declining},
    "primitives.density": dict.fromkeys(("is_dense_enough", "choose_kernel"), _as_for_the_example),
    "primitives.segment_reduce": {"_is_hypersparse": _as_for_the_example},
}
