"""Between a compressed Pattern and the arrays of a native tensor, which have batch and block dimensions."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, from_entries
from sparse_dispatch._core.layout import BSC, BSR
from sparse_dispatch._core.operands import differ
from sparse_dispatch._core.pattern import Block, Pattern, unravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.primitives.indices import expand_offsets, join_batches
from sparse_dispatch.lowering.torch_internals import surely


def block_of(layout: torch.layout, values: Tensor, batch_dims: int) -> Block | None:
    """In the order in which native values lie in memory, so that they can be shared."""
    if layout not in (BSR, BSC):
        return None
    sides = values.shape[batch_dims + 1 : batch_dims + 3]
    if len(sides) != 2 or 0 in sides:
        raise PatternError(f"values of shape {tuple(values.shape)} do not hold blocks")
    by_column = values.stride(batch_dims + 1) < values.stride(batch_dims + 2) and 1 not in sides
    return Block(int(sides[0]), int(sides[1]), bool(by_column))


def from_arrays(
    layout: torch.layout, shape: Sequence[int], offsets: Tensor, ids: Tensor, values: Tensor, coalesced: bool
) -> tuple[Pattern, Tensor]:
    """`shape` has the dense dimensions too. Checks shapes, but not yet the indices."""
    batch_dims = max(offsets.dim() - 1, 0)
    block, sparse_shape = block_of(layout, values, batch_dims), tuple(shape[: batch_dims + 2])
    if len(sparse_shape) < batch_dims + 2 or not (offsets.dim() and ids.dim()):
        raise PatternError(
            f"offsets of shape {tuple(offsets.shape)} do not fit a tensor of shape {tuple(shape)}"
        )
    if block and any(surely(n % side != 0) for n, side in zip(sparse_shape[-2:], block[:2], strict=True)):
        raise PatternError(
            f"blocks of {block.rows} x {block.columns} do not tile a tensor of shape {tuple(shape)}"
        )
    pattern = Pattern.compressed(layout, sparse_shape, offsets, ids, coalesced, block)
    batch, count, sides = pattern.batch_shape, ids.size(-1), block[:2] if block else ()
    expected = {"values": (values, (*batch, count, *sides, *shape[batch_dims + 2 :]))}
    if batch:
        expected |= {
            "offsets": (offsets, (*batch, pattern.compressed_shape[-1] + 1)),
            "indices": (ids, (*batch, count)),
        }
    for name, (array, wanted) in expected.items():
        if array.dim() != len(wanted) or any(map(differ, array.shape, wanted)):
            raise PatternError(
                f"a tensor of shape {tuple(shape)} with {count} entries cannot have {name} of shape "
                f"{tuple(array.shape)}"
            )
    if batch:
        joined = join_batches(offsets, count)
        pattern = Pattern.compressed(layout, sparse_shape, joined, ids.flatten(), coalesced, block, even=True)
    if block and block.by_column:
        values = values.transpose(batch_dims + 1, batch_dims + 2)
    return pattern, values.flatten(0, batch_dims + len(sides))


def count_in_each(pattern: Pattern) -> int:
    """The entries or blocks in each matrix of an even batch."""
    return pattern.index_count // torch.sym_max(math.prod(pattern.batch_shape), 1)  # type: ignore[no-any-return]


def native_ids(pattern: Pattern) -> Tensor:
    ids = pattern.plain_ids
    return ids.reshape(*pattern.batch_shape, count_in_each(pattern)) if pattern.batch_shape else ids


def native_offsets(pattern: Pattern) -> Tensor:
    offsets = pattern.offsets
    if pattern.batch_shape:
        batches, rows = math.prod(pattern.batch_shape), pattern.compressed_shape[-1]
        starts = torch.arange(batches, device=offsets.device)[:, None] * rows
        offsets = offsets[starts + torch.arange(rows + 1, device=offsets.device)] - offsets[starts]
        offsets = offsets.view(*pattern.batch_shape, rows + 1)
    return offsets.to(pattern.plain_ids.dtype)


def native_values(pattern: Pattern, values: Tensor) -> Tensor:
    """A view."""
    batch, block = pattern.batch_shape, pattern.block
    if not (batch or block):
        return values
    sides = block[:2][:: -1 if block.by_column else 1] if block else ()
    values = values.unflatten(0, (*batch, count_in_each(pattern), *sides))
    return values.transpose(len(batch) + 1, len(batch) + 2) if block and block.by_column else values


def _counts(pattern: Pattern) -> Tensor:
    bounds = (
        torch.arange(math.prod(pattern.batch_shape) + 1, device=pattern.device) * pattern.compressed_shape[-1]
    )
    return pattern.offsets[bounds].diff()


def _padded(a: SparseTensor) -> SparseTensor:
    """Zeros go to the first positions that a matrix does not store."""
    pattern, counts = a._pattern.of_blocks(), _counts(a._pattern)
    most, rows, length = int(counts.max()), pattern.compressed_shape[-1], pattern.plain_size
    batch, row = unravel(expand_offsets(pattern.offsets, pattern.nnz), (len(counts), rows))
    free = counts.new_ones((len(counts), most + 1), dtype=torch.bool)
    free[batch, (row * length + pattern.plain_ids).clamp_max(most)] = False
    batch, position = (free & (free.cumsum(1) <= (most - counts)[:, None])).nonzero().unbind(1)
    filler = (
        unravel(batch, pattern.batch_shape)
        + unravel(position, (rows, length))[:: -1 if pattern.compressed_dim else 1]
    )
    ids = [torch.cat(pair) for pair in zip(pattern.coordinates(), filler, strict=True)]
    values = values_of(a).unflatten(0, (pattern.nnz, a._pattern.block_area))
    padded = from_entries(
        pattern.format,
        pattern.shape,
        ids,
        torch.cat([values, values.new_zeros((len(batch), *values.shape[1:]))]),
    )
    return from_values(padded._pattern.with_blocks_of(a._pattern), values_of(padded).flatten(0, 1))


def evened(a: SparseTensor) -> SparseTensor:
    """With equally many entries in each matrix of a batch, as native arrays need. Eager mode only."""
    if a._pattern.even or not a._pattern.batch_shape:
        return a
    if _counts(a._pattern).diff().any():
        a = _padded(coalesced(a))
    return from_values(dataclasses.replace(a._pattern, even=True), values_of(a))
