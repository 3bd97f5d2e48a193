"""The bridge between a sparse tensor and its values, over which all gradients pass.

Note [Gradients of values]
Rules read `values_of(a)`, compute on plain tensors, and return `from_values(pattern, values)`. The two are
each other's derivative, so a sparse tensor's gradient is a sparse tensor on its pattern; see `gradients.py`.

Duplicates add. Each duplicate of a position therefore has that position's whole gradient, while the sparse
gradient, whose own duplicates would add, must hold it once. That costs a sort on the way into a tensor and
another on the way out. Inside a compiled graph or a `torch.func` transform, where nobody can look at the
gradient in between, a tensor remembers the values that it was made from and gradients go straight to those.
"""

from typing import Any, cast

import torch
from torch import Tensor

from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import Contents, SparseTensor
from sparse_dispatch.lowering.torch_internals import (
    Function,
    is_traced,
    is_transformed,
    outside_transforms,
    without_torch_function,
)


def tracks_gradient(a: Tensor) -> bool:
    if not torch.is_grad_enabled():
        return False
    with without_torch_function():
        return a.requires_grad


def keep_pattern(ctx: Any, pattern: Pattern) -> None:
    ctx.pattern = pattern.owned()
    ctx.set_materialize_grads(False)  # autograd would make dense zeros for a missing gradient


class ValuesOf(Function):
    @staticmethod
    def forward(a: SparseTensor) -> Tensor:
        return a._stored.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[SparseTensor], output: Tensor) -> None:
        keep_pattern(ctx, inputs[0]._pattern)


class FromValues(Function):
    @staticmethod
    def forward(pattern: Pattern, values: Tensor) -> SparseTensor:
        return SparseTensor._holding(Contents(pattern, values.detach()))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Pattern, Tensor], output: Tensor) -> None:
        keep_pattern(ctx, inputs[0])


class Overwrite(Function):
    """Records that `a` now holds `values`."""

    @staticmethod
    def forward(ctx: Any, a: SparseTensor, values: Tensor) -> SparseTensor:
        keep_pattern(ctx, a._pattern)
        ctx.mark_dirty(a)
        return a


class LentValues(torch.autograd.Function):
    """Autograd refuses a write to a view that a Function made, and its use after a write to its base."""

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad

    jvp = backward


def lent(a: SparseTensor, values: Tensor) -> Tensor:
    """The values of `a` for the user, who may not write to them in a way that its history would miss."""
    if is_transformed(values) or not torch.is_grad_enabled():
        return values
    if not values.requires_grad:
        with torch.no_grad():  # then autograd refuses only a write of something that requires grad
            return values.view_as(values)
    # A leaf has no history to miss, and traced values are the history.
    if a.is_leaf or (a._traced_values and a._traced_values[1] is values):
        return values
    with outside_transforms():
        guarded: Tensor = LentValues.apply(values)
    return guarded


def values_of(a: SparseTensor) -> Tensor:
    """Differentiable. The result may be used only in ways that add duplicates up."""
    if a._traced_values is not None:
        stored, traced = a._traced_values
        if stored is a._stored and (tracks_gradient(a) or is_transformed(traced)):
            return traced
    if not tracks_gradient(a):
        return a._stored
    with outside_transforms():
        values: Tensor = ValuesOf.apply(a)
    return values


def from_values(pattern: Pattern, values: Tensor) -> SparseTensor:
    """Differentiable."""
    a: SparseTensor
    if values.is_conj() or values.is_neg():  # kernels and `__torch_dispatch__` would overlook these flags
        values = values.resolve_conj().resolve_neg()
    if is_transformed(values):
        a = SparseTensor._holding(Contents(pattern, values.detach()))
        a._traced_values = a._stored, values
        return a
    if not tracks_gradient(values):
        return SparseTensor._holding(Contents(pattern, values.detach() if values.requires_grad else values))
    with outside_transforms():
        a = cast(SparseTensor, FromValues.apply(pattern, values))
    if is_traced(values):
        a._traced_values = a._stored, values
    return a


def record_overwrite(a: SparseTensor, values: Tensor) -> None:
    """Tells autograd that `a` was changed in place to hold a copy of `values`."""
    if not is_transformed(values) and (tracks_gradient(a) or tracks_gradient(values)):
        Overwrite.apply(a, values)
    a._traced_values = (a._stored, values) if is_traced(values) or is_transformed(values) else None
