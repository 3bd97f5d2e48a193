"""What rules do with a tensor's entries, whatever its layout; see Note [Entries]. All is differentiable."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.layout import COMPRESSED_DIM, COO, CSC, CSR, Format
from sparse_dispatch._core.pattern import Block, Pattern, ravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import is_inexact
from sparse_dispatch.lowering.kernels.axis import derived_from
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives import merge
from sparse_dispatch.lowering.primitives.group import Groups, group
from sparse_dispatch.lowering.primitives.indices import compress_ids, true_positions
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import is_readable, operators_are_watched


def sum_rows(entries: Entries, x: Tensor, rows: int) -> Tensor:
    """segment_reduce without weights, for an `x` of any rank."""
    if x.dim() <= 2:
        return segment_reduce(entries, None, x, rows)
    return segment_reduce(entries, None, x.flatten(1), rows).view(rows, *x.shape[1:])


def take_rows(x: Tensor, ids: Tensor) -> Tensor:
    """x[ids], whose gradient is summed in float32 and in a fixed order, unlike that of indexing."""
    if tracks_gradient(x):
        return sum_rows(Entries(None, ids), x, ids.size(0))
    return (
        x.index_select(0, ids) if is_readable(x) and ids.dim() == 1 else x[ids]
    )  # which takes twice as long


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


def _read_once(pattern: Pattern) -> Sequence[Tensor]:
    """The coordinates for a sort, which checks them as it reads them, and keeps none."""
    is_as_stored = pattern.layout == COO and all(t.dtype == torch.int64 for t in pattern.indices)
    return pattern.indices if is_as_stored else pattern.coordinates()


def _summed(
    format: Format, shape: Sequence[int], ids: Sequence[Tensor], values: Tensor, source: Pattern | None = None
) -> tuple[Pattern, Tensor]:
    if ids and not format.blocksize and merge.can_merge(values):
        like, is_sorted = (
            (source.indices[:2], not source.block and source.is_coalesced) if source else ((), False)
        )
        compress = format.layout != COO
        indices, sums = merge.coalesce(*_sort_keys(format, shape, ids), values, compress, like, is_sorted)
        if compress:
            return Pattern.compressed(format.layout, shape, indices[0], indices[1]), sums
        return Pattern.coo(indices[0], shape, True), sums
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
    pattern: Pattern, values: Tensor, combine: Callable[[Pattern, Tensor], tuple[Pattern, Tensor]]
) -> SparseTensor:
    if pattern.block is None:
        return from_values(*combine(pattern, values))
    blocks, values = combine(
        pattern.of_blocks(), values.unflatten(0, (pattern.index_count, pattern.block_area))
    )
    return from_values(blocks.with_blocks_of(pattern), values.flatten(0, 1))


class Duplicates(NamedTuple):
    """How the entries of a pattern fall on those of its coalesced form."""

    distinct: Pattern
    places: Tensor | None  # of each entry, among those; a graph does without
    firsts: Tensor  # of the entries at each


def _duplicates(pattern: Pattern, like: Tensor) -> Duplicates:
    distinct, groups = pattern_of(pattern.format, pattern.shape, pattern.coordinates(), like)
    places = groups.of_each_entry() if pattern.is_in_memory else None
    return Duplicates(distinct.owned(), places, groups.order[groups.offsets[:-1]])


def known_duplicates(pattern: Pattern) -> list[Duplicates]:
    """Empty until backward has needed them. It asks several times, and so do later steps on equal indices."""
    if (
        not (pattern.is_in_memory and runs_cpp(pattern.indices[0]))
        or operators_are_watched()
        or torch.is_inference_mode_enabled()
    ):
        return []
    return derived_from(pattern.axes(), ("duplicates", pattern.layout, pattern.shape), list[Duplicates])


def without_repeats(pattern: Pattern, values: Tensor) -> SparseTensor:
    """A coalesced tensor from entries whose duplicates repeat one value, as gradients do."""

    def first_of_each(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
        if not (known := known_duplicates(pattern)):
            known.append(_duplicates(pattern, values))
        return known[0].distinct, take_rows(values, known[0].firsts)

    return (
        from_values(pattern, values)
        if pattern.is_coalesced
        else _made_distinct(pattern, values, first_of_each)
    )


def coalesced(a: SparseTensor) -> SparseTensor:
    if a._pattern.is_coalesced:
        return a
    if a._pattern.block is None and merge.can_merge(a._stored) and tracks_gradient(a):
        for distinct, places, _ in known_duplicates(a._pattern):  # with the bits that a sort would give
            values, sums = values_of(a), a._stored.new_full((distinct.nnz,), -0.0, dtype=torch.float64)
            return from_values(distinct, sums.index_add_(0, places, values.double()).to(values.dtype))  # type: ignore[arg-type]
    return _made_distinct(
        a._pattern, values_of(a), lambda p, x: _summed(p.format, p.shape, _read_once(p), x, p)
    )


def summable(a: SparseTensor) -> SparseTensor:
    """For linear operations, which can leave duplicates alone unless their sum saturates or wraps around."""
    return a if is_inexact(a.dtype) else coalesced(a)


def in_format(a: SparseTensor, format: Format) -> SparseTensor:
    """Coalesced, unless the format is already that of `a`."""
    pattern = a._pattern
    if format == pattern.format:
        return a
    is_across = {format.layout, pattern.layout} == {CSR, CSC} and a.dim() == 2
    if is_across and merge.can_merge(a._stored) and pattern.is_coalesced:
        arrays = pattern.offsets, pattern.plain_ids, values_of(a)
        (offsets, ids), values = merge.transpose_compressed(*arrays, pattern.plain_size)
        return from_values(Pattern.compressed(format.layout, pattern.shape, offsets, ids), values)
    if format.layout in (COO, CSR) and pattern.is_row_major:
        return from_values(
            Pattern.from_sorted(format.layout, pattern.shape, pattern.coordinates()), values_of(a)
        )
    return from_values(*_summed(format, pattern.shape, _read_once(pattern), values_of(a), pattern))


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
