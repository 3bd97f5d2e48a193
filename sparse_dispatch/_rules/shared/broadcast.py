"""Broadcasting a sparse tensor, which repeats its entries.

Note [Broadcasts in graphs]
A traced broadcast remembers what it was made from. Products and reductions read that instead, and the
compiler then drops the copies as dead code.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.entries import take_rows, zero_ids
from sparse_dispatch._core.layout import COO
from sparse_dispatch._core.operands import differ, same_shape
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.limits import require_countable, require_room
from sparse_dispatch.lowering.primitives.library import needs_autograd, quickest
from sparse_dispatch.lowering.primitives.segments import repeat_indices, take_segments
from sparse_dispatch.lowering.torch_internals import is_readable, is_traced, surely, version_of


def target_shape(name: str, old: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Checked, with each -1 resolved."""
    extra = len(sizes) - len(old)
    if extra < 0:
        raise OperandError(
            f"{name}: a tensor of shape {tuple(old)} cannot lose dimensions to become {tuple(sizes)}"
        )
    shape = []
    for dim, size in enumerate(sizes):
        before = old[dim - extra] if dim >= extra else 1
        if surely(size == -1) and dim >= extra:
            size = before
        elif surely(size < 0):
            raise OperandError(
                f"{name}: dimension {dim} cannot have size {size}; -1 keeps an existing dimension"
            )
        elif not surely(before == 1) and differ(before, size):
            raise OperandError(
                f"{name}: dimension {dim} has size {before} and cannot become {size}; only size 1 expands"
            )
        shape.append(size)
    return tuple(shape)


def lifted(x: Tensor, rank: int) -> Tensor:
    """With leading dimensions of size 1, up to that rank. It shares the values."""
    ones = (1,) * (rank - x.dim())
    if not (ones and isinstance(x, SparseTensor)):
        return x[(None,) * len(ones)] if ones else x
    pattern, values = x._pattern, values_of(x)
    if pattern.layout == COO:
        indices = (zero_ids(values),) * len(ones) + pattern.indices
        return from_values(
            Pattern(COO, ones + pattern.shape, indices, pattern.coalesced, borrowed=pattern.borrowed), values
        )
    return from_values(pattern.rebatched(ones + pattern.shape), values)


def _repeated(values: Tensor, outer: int, inner: int, dense_shape: Sequence[int]) -> Tensor:
    """All entries `outer` times over, and each `inner` times in a row."""
    if values.dtype in HALF and tracks_gradient(values):  # the gradient is a sum
        return _repeated(values.float(), outer, inner, dense_shape).to(values.dtype)
    repeated = values[None, :, None].expand(outer, -1, inner, *dense_shape)
    return repeated.clone(memory_format=torch.contiguous_format).flatten(0, 2)


def _grown(old: Sequence[int], new: Sequence[int]) -> list[int]:
    return [
        dim for dim, (m, n) in enumerate(zip(old, new, strict=True)) if surely(m == 1) and not surely(n == 1)
    ]


def _varying(old: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(old) if not surely(size == 1)]


def _broadcast_coo(
    pattern: Pattern, values: Tensor, shape: Sequence[int], dense: Sequence[int]
) -> SparseTensor:
    extra, nnz = len(shape) - len(pattern.shape), pattern.nnz
    old = (1,) * extra + pattern.shape
    varying = _varying(old)
    # Dimensions that grow before all others repeat the whole list, and the rest repeat each entry. That keeps
    # the order, unless one grows between two that vary.
    first, last = (varying[0], varying[-1]) if varying else (0, 0)
    outer = [dim for dim in range(len(shape)) if dim < first]
    inner = [dim for dim in range(len(shape)) if dim >= first and dim not in varying]
    copies = math.prod(shape[dim] for dim in inner)
    sources, steps, sizes = [], [], []
    for dim, size in enumerate(shape):
        later = math.prod(shape[d] for d in (outer if dim in outer else inner) if d > dim)
        sources.append(pattern.indices[dim - extra] if dim in varying else None)
        steps.append(copies if dim in varying else later * nnz * copies if dim in outer else later)
        sizes.append(nnz if dim in varying else size)
    lists = math.prod(shape[:first])
    matrix = repeat_indices(zero_ids(values[:0]), sources, steps, sizes, lists * nnz * copies)
    ordered = not any(first < dim < last for dim in _grown(old, shape)) and pattern.claim_for_copies
    return from_values(Pattern.coo(matrix, shape, ordered), _repeated(values, lists, copies, dense))


def _broadcast_compressed(
    pattern: Pattern, values: Tensor, shape: Sequence[int], dense: Sequence[int]
) -> SparseTensor:
    old = pattern.rebatched((1,) * (len(shape) - len(pattern.shape)) + pattern.shape)
    new = dataclasses.replace(old, shape=tuple(shape))
    count, area, ids, offsets = old.index_count, old.block_area, old.plain_ids, old.offsets
    inner = new.plain_size if _grown([old.plain_size], [new.plain_size]) else None
    grown, varying = _grown(old.compressed_shape, new.compressed_shape), _varying(old.compressed_shape)
    outer = math.prod(new.compressed_shape[dim] for dim in grown)
    blocks = values.unflatten(0, (count, area))
    if grown and varying and grown[-1] > varying[0]:  # rows are repeated between others
        if inner is not None:
            halfway = list(old.shape)
            halfway[-2 if old.compressed_dim else -1] = inner
            a = _broadcast_compressed(old, values, halfway, dense)
            return _broadcast_compressed(a._pattern, values_of(a), shape, dense)
        rows = (
            torch.arange(offsets.size(0) - 1, device=ids.device)
            .view(old.compressed_shape)
            .expand(new.compressed_shape)
        )
        offsets, ids, blocks = take_segments_of(offsets, ids, blocks, rows.flatten(), count * outer)
        blocks = blocks.expand(-1, -1, *dense).contiguous()
    else:
        blocks = _repeated(blocks, outer, 1 if inner is None else inner, (area, *dense))
        source, size = (ids, count) if inner is None else (None, inner)
        like = ids if inner is None or surely(inner < 2**31) else ids[:0].long()
        ids = repeat_indices(like, [source], [1], [size], blocks.size(0))[0]
        lengths = offsets.diff().long().view(old.compressed_shape) * (1 if inner is None else inner)
        offsets = lengths.new_zeros(math.prod(new.compressed_shape) + 1)
        offsets[1:].view(new.compressed_shape).copy_(lengths)
        offsets.cumsum_(0)
    result = Pattern.compressed(
        old.layout, shape, offsets, ids, pattern.claim_for_copies, old.block, old.even
    )
    return from_values(result, blocks.flatten(0, 1))


def take_segments_of(
    offsets: Tensor, ids: Tensor, values: Tensor, rows: Tensor, total: int | None = None
) -> list[Tensor]:
    """The offsets, ids and values of the chosen rows. Differentiable."""
    if not needs_autograd(values):
        taken: list[Tensor] = quickest(take_segments, offsets, rows, ids, values)(
            offsets, rows, [ids, values], total
        )
        return taken
    offsets, ids, entries = take_segments(
        offsets, rows, [ids, torch.arange(ids.size(0), device=ids.device)], total
    )
    return [offsets, ids, take_rows(values, entries)]


def _require_room(pattern: Pattern, values: Tensor, shape: Sequence[int], dense: Sequence[int]) -> None:
    require_countable((*shape, *dense))
    nnz = pattern.nnz * math.prod(shape) // max(math.prod(pattern.shape), 1)
    size = nnz * math.prod(dense) * values.itemsize
    if pattern.layout == COO:
        size += nnz * 8 * len(shape)
    else:
        rows = math.prod(pattern.rebatched(shape).compressed_shape)
        size += nnz // pattern.block_area * pattern.plain_ids.itemsize + 8 * rows
    require_room("broadcast", f"the {nnz:,} entries of shape {(*shape, *dense)}", size, values.device)


def broadcast(a: SparseTensor, shape: Sequence[int]) -> SparseTensor:
    """To a shape that is known to fit. It keeps the layout."""
    if same_shape(a.shape, shape):
        return a
    pattern, values, sparse_dims = a._pattern, values_of(a), len(shape) - a.dense_dim()
    sparse, dense = shape[:sparse_dims], shape[sparse_dims:]
    if is_readable(values):  # a graph may never make it
        _require_room(pattern, values, sparse, dense)
    if same_shape(sparse, pattern.shape):
        result = from_values(pattern, _repeated(values, 1, 1, dense))
    else:
        result = (_broadcast_coo if pattern.layout == COO else _broadcast_compressed)(
            pattern, values, sparse, dense
        )
    if is_traced(values):
        source: Any = lifted(before_broadcast(a), len(shape))
        remember_source(result, source.clone())
    return result


def remember_source(a: SparseTensor, source: SparseTensor) -> None:
    a._contents.broadcast_from = source, a._stored, version_of(a._stored)


def before_broadcast(a: SparseTensor) -> SparseTensor:
    """`a`, or a tensor of its rank that broadcasts to it; see Note [Broadcasts in graphs]."""
    if a._contents.broadcast_from is None:
        return a
    source, values, version = a._contents.broadcast_from
    if values is not a._stored or version is None or version != version_of(values):
        return a
    return cast(SparseTensor, source if tracks_gradient(a) else source.detach())
