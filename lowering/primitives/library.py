"""Registration in the `sparse_dispatch` operator namespace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering import torch_internals
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.kernels.axis import Grouping
from sparse_dispatch.lowering.kernels.ownership import with_derived
from sparse_dispatch.lowering.kernels.select import runs_cpp

_library = torch.library.Library("sparse_dispatch", "FRAGMENT")

_implementations: dict[Callable[..., Any], Callable[..., Any]] = {}
ON_PATTERNS: dict[Any, Callable[..., Any]] = {}  # operators that take `prepared`, and what they run
_PLAIN = (Tensor, torch.nn.Parameter)
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)  # the operators take any strides


def define(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any], needs_host: bool = False
) -> Callable[..., Any]:
    """One that `needs_host`, to read a tensor or to change Python's state, is kept out of CUDA graphs."""
    name = _library.define(schema, tags=(*_TAGS, torch.Tag.cudagraph_unsafe) if needs_host else _TAGS)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparse_dispatch::{name}", fake, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.sparse_dispatch, name).default
    _implementations[operator] = implementation
    return operator


def _given(indices: Sequence[Tensor | None], prepared: Sequence[Any]) -> list[Tensor | None]:
    offsets, order, schedule, *visited = prepared
    derived = [{"visited": ids, "ids": ids if order is None else None} for ids in visited]
    derived[0] |= {"grouping": None if offsets is None else Grouping(offsets, order), "schedule": schedule}
    return [x if x is None else with_derived(x, **more) for x, more in zip(indices, derived, strict=True)]


def define_on_pattern(
    schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Its indices are its first two arguments, or a list in its second. See Note [Prepared patterns]."""

    def run(first: Any, second: Any, *rest: Any, prepared: Sequence[Tensor | None] | None = None) -> Any:
        if prepared and isinstance(second, list | tuple):
            second = _given(second, prepared)
        elif prepared:
            first, second = _given((first, second), prepared)
        return implementation(first, second, *rest)

    schema = schema.replace(") ->", ", *, Tensor?[]? prepared=None) ->")
    operator = define(schema, run, lambda *arguments, prepared=None: fake(*arguments))
    _implementations[operator], ON_PATTERNS[operator] = implementation, run
    return operator


def needs_autograd(*tensors: Tensor | None) -> bool:
    """False only if no derivative of any kind is being taken."""
    if torch_internals.functorch_is_active() or torch_internals.forward_ad_is_active():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def can_skip_operators(*tensors: Tensor | None, runs: Callable[[Tensor], bool] = runs_cpp) -> bool:
    """Whether a kernel may take these directly, as nothing traces, profiles or differentiates them."""
    if torch_internals.operators_are_watched():
        return False
    for x in tensors:
        if x is None:
            continue
        if type(x) not in _PLAIN or not runs(x):
            return False
        if x.dtype in INDICES:
            if torch_internals.is_transformed(x):  # one that a transform made stays in its wrapper
                return False
        elif torch_internals.is_lazy(x) or (x.requires_grad and torch.is_grad_enabled()):
            return False
    return True


def quickest(operator: Callable[..., Any], *tensors: Tensor | None) -> Callable[..., Any]:
    """For a call on these tensors: the operator, or its implementation, which saves the dispatcher's time."""
    return _implementations[operator] if can_skip_operators(*tensors) else operator


def for_generated_code(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Its tensors are plain and need no autograd, so only a profiler or a mode needs the dispatcher."""
    implementation = _implementations[operator]
    return lambda *arguments: (operator if torch_internals.operators_are_watched() else implementation)(
        *arguments
    )


def backward_of(*functions: Any) -> Callable[[Callable[..., Any]], None]:
    """Sets the backward of autograd Functions that are defined by each other, from another module."""

    def register(backward: Callable[..., Any]) -> None:
        for function in functions:
            function.backward = staticmethod(backward)

    return register
