"""The greatest and least elements, and where they are. Absent entries count as zeros."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.entries import coalesced, in_format
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.pattern import ravel, unravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.reductions import reduction
from sparse_dispatch._rules.shared.slices import Dims, Slices, reduced_dims
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.library import needs_autograd


class WithGradientOf(torch.autograd.Function):
    """The value of one tensor with the gradient of another. Adding a difference would lose infinities."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, other: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.dtype = inputs[1].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad.to(ctx.dtype)


def _extreme_of(slices: Slices, values: Tensor, how: str) -> Tensor:
    if values.is_complex():
        raise OperandError(f"{how}: complex numbers have no order")
    values = values.detach()
    stored = slices.scattered(values.to(torch.uint8) if values.dtype == torch.bool else values, how)
    with_zero = stored.clamp_min(0) if how == "amax" else stored.clamp_max(0)
    return torch.where(slices.absent() > 0, with_zero, stored).to(values.dtype)


def extreme(slices: Slices, values: Tensor, how: str) -> Tensor:
    """Equal elements share the gradient, and the share of an absent one is lost."""
    best = _extreme_of(slices, values, how)
    if not needs_autograd(values):
        return best
    wide = accumulation_dtype(values.dtype)
    tied = values == slices.each(best)
    ties = slices.total(tied.to(wide)) + slices.absent() * (best == 0)
    result: Tensor = WithGradientOf.apply(
        best, slices.total(values.to(wide).where(tied, 0)) / ties.clamp_min(1)
    )
    return result


def _located(name: str, a: SparseTensor, dim: int | None, keepdim: bool, how: str) -> tuple[Tensor, Tensor]:
    """The first extreme element of each slice, which takes the whole gradient, and its position."""
    dims = reduced_dims(name, a, dim)
    a = coalesced(in_format(with_sparse_dims(a, max(dims[-1] + 1, a._sparse_dims)), Format()))
    slices = Slices(a, dims, keepdim)
    pattern, values = slices.source._pattern, slices.values
    best, slot = _extreme_of(slices, values, how), slices.of_each_entry
    position = ravel([pattern.ids(d) for d in dims], [a.size(d) for d in dims])
    own = ravel([pattern.ids(d) for d in dims], [pattern.shape[d] for d in dims])  # before any broadcast

    # Row-major entries fill a slice from its start, up to its first absent element.
    order = slot.argsort(stable=True)
    counts = slot.new_zeros(slices.count).index_add(0, slot, torch.ones_like(slot))
    rank = torch.arange(pattern.nnz, device=a.device) - (counts.cumsum(0) - counts)[slot[order]]
    gap = slot.new_zeros(slices.count).index_add(0, slot[order], (own[order] == rank).long())
    gap = ravel(unravel(gap, [pattern.shape[d] for d in dims]), [a.size(d) for d in dims])

    column = (-1, *[1] * (values.dim() - 1))
    wins, never = (values == slices.each(best)) | (values != values), torch.iinfo(torch.int64).max
    found = slices.scattered(torch.where(wins, position.view(column), never), "amin", never)
    absent_wins = (slices.absent() > 0) & (best == 0)
    found = torch.where(absent_wins, found.minimum(gap.view(column[:-1])), found)
    if needs_autograd(values):
        chosen = values.where(position.view(column) == slices.each(found), 0)
        best = WithGradientOf.apply(best, slices.total(chosen))
    return slices.tensor(best), slices.tensor(found)


def _register(name: str) -> None:
    how, stock = f"a{name}", getattr(torch, name)

    @reduction(getattr(torch, how), how)
    def over_dims(input: SparseTensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        slices = Slices(input, reduced_dims(how, input, dim), keepdim)
        return slices.tensor(extreme(slices, slices.values, how))

    @reduction(getattr(torch, f"arg{name}"), f"arg{name}")
    def position(input: SparseTensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return _located(f"arg{name}", input.detach(), dim, keepdim, how)[1]  # type: ignore[arg-type]

    @reduction(stock)
    def reduced(input: SparseTensor, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return over_dims(input)
        return getattr(torch.return_types, name)(_located(name, input, dim, keepdim, how))

    @implements(name)
    def any_form(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "other" in kwargs or (args and isinstance(args[0], Tensor)):
            return getattr(torch, f"{name}imum")(input, *args, **kwargs)
        return reduced(input, *args, **kwargs)


_register("max")
_register("min")


@reduction(torch.aminmax, "aminmax")
def aminmax(input: SparseTensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((input.amin(dims, keepdim), input.amax(dims, keepdim)))
