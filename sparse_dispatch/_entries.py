"""What rules do with a tensor's entries, whatever its layout. All of it is differentiable."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch._autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._layout import COMPRESSED_DIM, COO
from sparse_dispatch._pattern import Pattern
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.primitives.group import Groups, group, locate
from sparse_dispatch.lowering.primitives.indices import true_positions
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import surely


def sum_rows(entries: Entries, x: Tensor, rows: int) -> Tensor:
    """segment_reduce without weights, for an `x` of any rank."""
    if x.dim() <= 2:
        return segment_reduce(entries, None, x, rows)
    return segment_reduce(entries, None, x.flatten(1), rows).view(rows, *x.shape[1:])


def take_rows(x: Tensor, ids: Tensor) -> Tensor:
    """x[ids], whose gradient is summed in float32 and in a fixed order, unlike that of indexing."""
    return sum_rows(Entries(None, ids), x, ids.size(0)) if tracks_gradient(x) else x.index_select(0, ids)


def _grouped(layout: torch.layout, shape: Sequence[int], ids: Sequence[Tensor]) -> tuple[Pattern, Groups]:
    if COMPRESSED_DIM[layout] == 1:
        groups = group(ids[::-1], shape[::-1])
        return Pattern.from_sorted(layout, shape, groups.distinct.unbind()[::-1]), groups
    groups = group(ids, shape)
    if layout == COO:
        return Pattern.coo(groups.distinct, shape, True), groups
    return Pattern.from_sorted(layout, shape, groups.distinct.unbind()), groups


def from_entries(
    layout: torch.layout, shape: Sequence[int], ids: Sequence[Tensor], values: Tensor
) -> SparseTensor:
    """A coalesced tensor from entries in any order; duplicates add."""
    pattern, groups = _grouped(layout, shape, ids)
    return from_values(pattern, sum_rows(Entries(groups.offsets, groups.order, "csr"), values, pattern.nnz))


def without_repeats(pattern: Pattern, values: Tensor) -> SparseTensor:
    """A coalesced tensor from entries whose duplicates repeat one value, as gradients do."""
    if pattern.is_coalesced:
        return from_values(pattern, values)
    distinct, groups = _grouped(pattern.layout, pattern.shape, pattern.coordinates())
    return from_values(distinct, take_rows(values, groups.order[groups.offsets[:-1]]))


def coalesced(a: SparseTensor) -> SparseTensor:
    pattern = a._pattern
    if pattern.is_coalesced:
        return a
    return from_entries(pattern.layout, pattern.shape, pattern.coordinates(), values_of(a))


def in_layout(a: SparseTensor, layout: torch.layout) -> SparseTensor:
    """Coalesced, unless the layout is already that of `a`."""
    pattern = a._pattern
    if layout == pattern.layout:
        return a
    if pattern.is_coalesced and COMPRESSED_DIM[layout] != 1 and pattern.compressed_dim != 1:
        return from_values(Pattern.from_sorted(layout, pattern.shape, pattern.coordinates()), values_of(a))
    return from_entries(layout, pattern.shape, pattern.coordinates(), values_of(a))


def to_dense(a: SparseTensor) -> Tensor:
    a = coalesced(a)
    values = values_of(a)
    return values.new_zeros(a.shape).index_put_(tuple(a._pattern.coordinates()), values)


def from_dense(x: Tensor, layout: torch.layout, sparse_dims: int) -> SparseTensor:
    stored = x != 0 if sparse_dims == x.dim() else (x != 0).flatten(sparse_dims).any(-1)
    by_column = COMPRESSED_DIM[layout] == 1
    positions = true_positions(stored.t() if by_column else stored)
    ids = positions.unbind()[::-1] if by_column else positions.unbind()
    shape = x.shape[:sparse_dims]
    pattern = (
        Pattern.coo(positions, shape, True) if layout == COO else Pattern.from_sorted(layout, shape, ids)
    )
    return from_values(pattern, x[tuple(ids)])


def _sample_dense(x: Tensor, pattern: Pattern) -> Tensor:
    sparse_dims = len(pattern.shape)
    varying = [dim for dim in range(sparse_dims) if not surely(x.size(dim) == 1)]
    x = x.squeeze([dim for dim in range(sparse_dims) if dim not in varying])
    if not varying:
        return x.expand(pattern.nnz, *x.shape)
    if not tracks_gradient(x):
        return x[tuple(pattern.ids(dim) for dim in varying)]
    if len(varying) == 1:
        return sum_rows(pattern.entries_along(varying[0]).transposed(), x, pattern.nnz)
    strides = [math.prod(x.shape[i + 1 : len(varying)]) for i in range(len(varying))]
    flat = torch.stack([pattern.ids(dim) * stride for dim, stride in zip(varying, strides, strict=True)])
    return take_rows(x.flatten(0, len(varying) - 1), flat.sum(0))


def sample(x: Tensor, pattern: Pattern) -> Tensor:
    """The value of `x` at each entry of the pattern. A dense `x` may have size 1 in a sparse dimension."""
    if not isinstance(x, SparseTensor):
        return _sample_dense(x, pattern)
    if x._pattern.same_as(pattern) and pattern.is_coalesced:
        return values_of(x)
    stored = coalesced(in_layout(x, COO))
    values = values_of(stored)
    found = locate(pattern.coordinates(), stored._pattern.indices, pattern.shape)
    return take_rows(torch.cat([values, values.new_zeros((1, *values.shape[1:]))]), found)
