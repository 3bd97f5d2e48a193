"""What rules do with a tensor's entries, whatever its layout; see Note [Entries]. All is differentiable."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.layout import COMPRESSED_DIM, COO, CSC, CSR, TRANSPOSED, Format
from sparse_dispatch._core.pattern import Block, Pattern, ravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import index_dtype, is_inexact
from sparse_dispatch.lowering.kernels.cpu.group_entries import group_entries
from sparse_dispatch.lowering.kernels.cpu.transpose_compressed import transpose_compressed
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.group import Groups, group
from sparse_dispatch.lowering.primitives.indices import compress_ids, true_positions
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce


def sum_rows(entries: Entries, x: Tensor, rows: int) -> Tensor:
    """segment_reduce without weights, for an `x` of any rank."""
    if x.dim() <= 2:
        return segment_reduce(entries, None, x, rows)
    return segment_reduce(entries, None, x.flatten(1), rows).view(rows, *x.shape[1:])


def take_rows(x: Tensor, ids: Tensor) -> Tensor:
    """x[ids], whose gradient is summed in float32 and in a fixed order, unlike that of indexing."""
    return sum_rows(Entries(None, ids), x, ids.size(0)) if tracks_gradient(x) else x[ids]


def zero_ids(values: Tensor) -> Tensor:
    return torch.zeros(values.size(0), dtype=torch.int64, device=values.device)


def group_by(ids: Sequence[Tensor], shape: Sequence[int], values: Tensor) -> Groups:
    """`group`, also for no dimensions at all."""
    groups = group(ids or [zero_ids(values)], shape or [1])
    return groups if ids else groups._replace(distinct=groups.distinct[:0])


def _sort_keys(format: Format, shape: Sequence[int], ids: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
    """What the format sorts by: the coordinates, or the compressed and the plain index."""
    ids, shape = list(ids), list(shape)
    if format.layout == COO:
        return ids, shape
    for dim, side in zip((-2, -1), format.blocksize or (), strict=False):
        ids[dim], shape[dim] = ids[dim] // side, shape[dim] // side
    if COMPRESSED_DIM[format.layout]:
        ids[-2:], shape[-2:] = ids[:-3:-1], shape[:-3:-1]
    return [ravel(ids[:-1], shape[:-1]), ids[-1]], [math.prod(shape[:-1]), shape[-1]]


def pattern_of(
    format: Format, shape: Sequence[int], ids: Sequence[Tensor], values: Tensor
) -> tuple[Pattern, Groups]:
    """The coalesced pattern that covers these entries, and the entries of each position or block."""
    keys, sizes = _sort_keys(format, shape, ids)
    groups = group_by(keys, sizes, values)
    if format.layout == COO:
        return Pattern.coo(groups.distinct, shape, True), groups
    offsets, block = compress_ids(groups.distinct[0], sizes[0]), format.blocksize and Block(*format.blocksize)
    return Pattern.compressed(format.layout, shape, offsets, groups.distinct[1].clone(), True, block), groups


def _in_one_kernel(
    format: Format, shape: Sequence[int], ids: Sequence[Tensor], values: Tensor, source: Pattern | None
) -> tuple[Pattern, Tensor] | None:
    if format.blocksize or not (ids and values.dim() == 1 and can_skip_operators(values)):
        return None
    index: torch.dtype | None = None
    if format.layout != COO:
        is_narrow = source is not None and source.indices[0].dtype == source.indices[1].dtype == torch.int32
        index = index_dtype(max(*shape, len(values))) if is_narrow else torch.int64
    last_is_sorted = source is not None and source.is_coalesced and not source.block
    if (found := group_entries(*_sort_keys(format, shape, ids), values, index, last_is_sorted)) is None:
        return None
    assert found.sums is not None
    if index is None:
        return Pattern.coo(found.indices[0], shape, True), found.sums
    return Pattern.compressed(format.layout, shape, found.indices[0], found.indices[1]), found.sums


def _summed(
    format: Format, shape: Sequence[int], ids: Sequence[Tensor], values: Tensor, source: Pattern | None = None
) -> tuple[Pattern, Tensor]:
    if found := _in_one_kernel(format, shape, ids, values, source):
        return found
    pattern, groups = pattern_of(format, shape, ids, values)
    entries = Entries(groups.offsets, groups.order, "csr")
    if format.blocksize:
        rows, columns = format.blocksize
        entries = Entries(
            (groups.of_each_entry() * rows + ids[-2] % rows) * columns + ids[-1] % columns, None
        )
    return pattern, sum_rows(entries, values, pattern.nnz)


def from_entries(format: Format, shape: Sequence[int], ids: Sequence[Tensor], values: Tensor) -> SparseTensor:
    """A coalesced tensor from entries in any order; duplicates add, and zeros fill up blocks."""
    return from_values(*_summed(format, shape, ids, values))


def _made_distinct(
    pattern: Pattern, values: Tensor, merge: Callable[[Pattern, Tensor], tuple[Pattern, Tensor]]
) -> SparseTensor:
    if pattern.block is None:
        return from_values(*merge(pattern, values))
    blocks, values = merge(
        pattern.of_blocks(), values.unflatten(0, (pattern.index_count, pattern.block_area))
    )
    return from_values(blocks.with_blocks_of(pattern), values.flatten(0, 1))


def without_repeats(pattern: Pattern, values: Tensor) -> SparseTensor:
    """A coalesced tensor from entries whose duplicates repeat one value, as gradients do."""

    def first_of_each(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
        distinct, groups = pattern_of(pattern.format, pattern.shape, pattern.coordinates(), values)
        return distinct, take_rows(values, groups.order[groups.offsets[:-1]])

    return (
        from_values(pattern, values)
        if pattern.is_coalesced
        else _made_distinct(pattern, values, first_of_each)
    )


def coalesced(a: SparseTensor) -> SparseTensor:
    if a._pattern.is_coalesced:
        return a
    return _made_distinct(
        a._pattern, values_of(a), lambda p, x: _summed(p.format, p.shape, p.coordinates(), x, p)
    )


def summable(a: SparseTensor) -> SparseTensor:
    """For linear operations, which can leave duplicates alone unless their sum saturates or wraps around."""
    return a if is_inexact(a.dtype) else coalesced(a)


def _across(a: SparseTensor) -> SparseTensor | None:
    pattern, values = a._pattern, values_of(a)
    if a.dim() != 2 or not (can_skip_operators(values) and pattern.is_coalesced):
        return None
    if (
        found := transpose_compressed(pattern.offsets, pattern.plain_ids, values, pattern.plain_size)
    ) is None:
        return None
    return from_values(
        Pattern.compressed(TRANSPOSED[pattern.layout], pattern.shape, found[0], found[1]), found[2]
    )


def in_format(a: SparseTensor, format: Format) -> SparseTensor:
    """Coalesced, unless the format is already that of `a`."""
    pattern = a._pattern
    if format == pattern.format:
        return a
    if {format.layout, pattern.layout} == {CSR, CSC} and (flipped := _across(a)) is not None:
        return flipped
    if format.layout in (COO, CSR) and pattern.is_row_major:
        return from_values(
            Pattern.from_sorted(format.layout, pattern.shape, pattern.coordinates()), values_of(a)
        )
    return from_values(*_summed(format, pattern.shape, pattern.coordinates(), values_of(a), pattern))


def to_dense(a: SparseTensor) -> Tensor:
    require_room(
        "to_dense", f"a dense tensor of shape {tuple(a.shape)}", a.numel() * a.element_size(), a.device
    )
    a = coalesced(a)
    values, ids = values_of(a), a._pattern.coordinates()
    if not ids:
        return values.sum(0, dtype=values.dtype)
    return values.new_zeros(a.shape).index_put_(tuple(ids), values)


def from_dense(x: Tensor, format: Format, sparse_dims: int) -> SparseTensor:
    shape = x.shape[:sparse_dims]
    stored = x != 0 if sparse_dims == x.dim() else (x != 0).flatten(sparse_dims).any(-1)
    if format.layout == COO:
        pattern = Pattern.coo(true_positions(stored), shape, True)
    else:
        block = format.blocksize and Block(*format.blocksize)
        if block:
            stored = stored.unflatten(-1, (shape[-1] // block.columns, block.columns)).any(-1)
            stored = stored.unflatten(-2, (shape[-2] // block.rows, block.rows)).any(-2)
        stored = stored.mT if COMPRESSED_DIM[format.layout] else stored
        rows = Pattern.from_sorted(CSR, stored.shape, true_positions(stored).unbind())
        pattern = Pattern.compressed(format.layout, shape, rows.offsets, rows.plain_ids.clone(), True, block)
    ids = pattern.coordinates()
    return from_values(pattern, x[tuple(ids)] if ids else x.expand(pattern.nnz, *x.shape).clone())
