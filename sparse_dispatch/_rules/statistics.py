"""Running sums, histograms and other summaries of the elements. Absent entries count as zeros."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, group_by, to_dense
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import wrap_dim
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.extremes import extreme
from sparse_dispatch._rules.reductions import reduction
from sparse_dispatch._rules.shared.dense_ranks import dense_ranks, dense_ranks_of_rows
from sparse_dispatch._rules.shared.slices import Dims, Slices, reduced_dims
from sparse_dispatch.lowering.dtypes import accumulation_dtype, is_inexact
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.indices import expand_offsets
from sparse_dispatch.lowering.torch_internals import surely


@reduction(torch.logsumexp, "logsumexp", "special_logsumexp")
def logsumexp(input: SparseTensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Dense, as an empty slice gives the logarithm of its size."""
    dtype = input.dtype if is_inexact(input.dtype) else torch.get_default_dtype()
    slices = Slices(input, reduced_dims("logsumexp", input, dim), keepdim)
    values, absent = slices.values.to(accumulation_dtype(dtype)), slices.absent()
    shift = extreme(slices, values.detach().real, "amax").nan_to_num(0, 0, 0)
    zeros = absent * (-shift).masked_fill(absent == 0, 0).exp()
    found = ((slices.total((values - slices.each(shift)).exp()) + zeros) * slices.copies).log() + shift
    if not isinstance(result := slices.tensor(found), SparseTensor):
        return result.to(dtype)
    is_stored = slices.tensor(torch.ones_like(found, dtype=torch.bool)).to_dense()
    size = found.new_ones(()).mul(slices.size * slices.copies)
    return to_dense(result).where(is_stored, size.log()).to(dtype)


@reduction(torch.cumsum, "cumsum")
def cumsum(input: SparseTensor, dim: int, *, dtype: Any = None) -> Tensor:
    """Each slice is stored from its first entry on."""
    a, dim = coalesced(input), wrap_dim("cumsum", dim, input.dim())
    if dim >= a._sparse_dims:
        return from_values(a._pattern, values_of(a).cumsum(dim - a._sparse_dims + 1, dtype=dtype))
    shape, ids, values, _ = Listing.of(a)
    others, size = [d for d in range(len(shape)) if d != dim], shape[dim]
    groups = group_by([ids[d] for d in others], [shape[d] for d in others], values)
    count, slot, tail = groups.distinct.size(1), groups.of_each_entry(), values.shape[1:]
    require_room("cumsum", "the slices that have entries", count * size * math.prod(tail) * 40, a.device)
    # With two spare slices, backward need not ask a graph whether there is more than one element.
    slices = values.new_zeros((count + 2, size, *tail)).index_put((slot, ids[dim]), values)
    sums = slices.cumsum(1, dtype=dtype)
    first = slot.new_full((count,), size).scatter_reduce(0, slot, ids[dim], "amin")
    offsets = torch.cat([first.new_zeros(1), (size - first).cumsum(0)])
    torch._check((total := offsets[-1].item()) >= 0)
    slot = expand_offsets(offsets, total)
    along = torch.arange(total, device=a.device) + (first - offsets[:-1])[slot]
    kept = [x[slot] for x in groups.distinct.unbind()]
    is_ordered = dim == len(shape) - 1
    return Listing(shape, (*kept[:dim], along, *kept[dim:]), sums[slot, along], is_ordered).sparse(
        a._pattern.format
    )


def _with_one_zero(a: SparseTensor) -> tuple[Tensor, Tensor]:
    """The stored numbers and one more that stands for the absent ones, and how many those are.

    If none is absent it repeats a stored number, so that it adds no value and keeps the range.
    """
    values = coalesced(a)._stored.flatten()
    absent = values.new_full((), a.numel() - values.size(0), dtype=torch.int64)
    extra = torch.cat([values, values.new_zeros(1)])[:1].masked_fill(absent > 0, 0)
    return torch.cat([values, extra.masked_fill(extra.isnan(), 0)]), absent


@reduction(torch.histc, "histc")
def histc(input: SparseTensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    values, absent = _with_one_zero(input.detach())  # type: ignore[arg-type]
    extra = values[-1:]
    probe = torch.cat([values.amin(0, True), values.amax(0, True), extra])
    its_bin = torch.cat([probe, extra]).histc(bins, min, max) - probe.histc(bins, min, max)
    return (values.histc(bins, min, max).double() + (absent - 1) * its_bin.double()).to(input.dtype)


def _distinct(ranks: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the ranks that have any weight: a position of each, their new numbers, and their weights."""
    counts = torch.zeros_like(ranks).index_add(0, ranks, weights)
    positions = torch.arange(ranks.size(0), device=ranks.device)
    first, is_there = ranks.scatter_reduce(0, ranks, positions, "amin", include_self=False), counts > 0
    return first[is_there], (is_there.cumsum(0) - 1)[ranks], counts[is_there]


@reduction(torch.unique, "unique")
def unique(
    input: SparseTensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Any = None,
) -> Any:
    a: Any = coalesced(input.detach())  # type: ignore[arg-type]
    if dim is None:
        values, absent = _with_one_zero(a)
        ranks = dense_ranks(values)
        first, inverse, counts = _distinct(ranks, torch.cat([torch.ones_like(ranks[1:]), absent.view(1)]))
        found = values[first]
        if return_inverse:
            stored = (inverse[:-1] - inverse[-1]).view(a._stored.shape)
            inverse = to_dense(from_values(a._pattern, stored)) + inverse[-1]
    else:
        dim = wrap_dim("unique", dim, a.dim())
        ranks = dense_ranks_of_rows(a.movedim(dim, 0).unsqueeze(-1).flatten(1))
        first, inverse, counts = _distinct(ranks, torch.ones_like(ranks))
        found = a.index_select(dim, first)
    extras = [x for x, is_wanted in ((inverse, return_inverse), (counts, return_counts)) if is_wanted]
    return (found, *extras) if extras else found


@implements("nanmean")
def nanmean(input: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not (input._sparse_dims and is_inexact(input.dtype)) or surely(input.numel() == 0):
        return to_dense(input).nanmean(dim, keepdim, dtype=dtype)  # type: ignore[arg-type]
    slices, dtype = Slices(input, reduced_dims("nanmean", input, dim), keepdim), dtype or input.dtype
    values = slices.values.to(accumulation_dtype(dtype))
    numbers = slices.size - slices.total(values.isnan().long())
    return slices.tensor((slices.total(values.masked_fill(values.isnan(), 0)) / numbers).to(dtype))


def _register_with_mean(name: str) -> None:
    @implements(f"{name}_mean")
    def rule(
        input: SparseTensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> tuple[Tensor, Tensor]:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        correction = int(unbiased) if correction is None else correction
        return getattr(input, name)(dim, correction=correction, keepdim=keepdim), input.mean(dim, keepdim)


_register_with_mean("var")
_register_with_mean("std")
