"""The modules and tensors that a call can reach."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch._core.layout import COO, is_sparse
from sparse_dispatch._core.native import compressed_arrays
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import native_coo_parts

_DEEPEST = 4


def plain_parts(x: Tensor) -> list[Tensor]:
    """The values, then any indices."""
    if isinstance(x, SparseTensor):
        return [x._stored, *x._pattern.index_parts]
    if not is_sparse(x):
        return [x]
    with torch.no_grad():
        *indices, values = native_coo_parts(x) if x.layout == COO else compressed_arrays(x)
    return [values, *indices]


def _names_in(code: Any) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names_in(constant)


def _members(name: str, x: Any) -> list[tuple[str, Any]]:
    if isinstance(x, dict):
        return [(f"{name}.{key}", value) for key, value in x.items()]
    if isinstance(x, list | tuple):
        return [(f"{name}.{i}", value) for i, value in enumerate(x[:1000])]
    if isinstance(x, functools.partial):
        return [(name, x.func), (name, x.args), *x.keywords.items()]
    if inspect.ismethod(x):
        return [(name, x.__self__), (name, x.__func__)]
    if inspect.isfunction(x):
        cells = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        found = [(key, cell.cell_contents) for key, cell in cells if "empty" not in repr(cell)]
        return found + [(key, x.__globals__[key]) for key in _names_in(x.__code__) if key in x.__globals__]
    if inspect.ismodule(x) or inspect.isclass(x):
        return []
    return [(f"{name}.{key}", value) for key, value in getattr(x, "__dict__", {}).items()]


class Holdings:
    """Through the arguments, and the attributes, closure and globals of the function. Names are paths."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self._seen: dict[int, Any] = {}
        try:
            named = (
                inspect.signature(f.forward if isinstance(f, nn.Module) else f)
                .bind(*args, **kwargs)
                .arguments
            )
        except (TypeError, ValueError):
            named = {"args": args, **kwargs}
        for name, x in (*named.items(), ("", f)):
            self._visit(name, x, 0)

    def _visit(self, name: str, x: Any, depth: int) -> None:
        if id(x) in self._seen or depth > _DEEPEST:
            return
        self._seen[id(x)] = x
        if isinstance(x, Tensor):
            self.tensors.append((name.lstrip("."), x))
        elif isinstance(x, nn.Module):
            self.modules.append(x)
            held = [*x.named_parameters(recurse=False), *x.named_buffers(recurse=False), *x.named_children()]
            for key, value in held:
                self._visit(f"{name}.{key}", value, depth)
            for key, value in vars(x).items():
                if isinstance(value, Tensor | list | tuple):
                    self._visit(f"{name}.{key}", value, _DEEPEST - 1)
        else:
            for key, value in _members(name, x):
                self._visit(key, value, depth + 1)
