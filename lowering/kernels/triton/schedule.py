"""How the rows of a pattern are shared between programs.

The front of a long row is cut into whole pieces. Pieces do not overlap, so each can be numbered by where it
begins, divided by its length. That takes no scan, and no size depends on the data: numbers that no row uses
are empty pieces. Neighbouring rows are then ordered by their work, so that those of one tile finish together.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import last_not_above, positions

PIECE = 128  # entries
_NEIGHBOURS, _COMPARED_AT_ONCE = 256, 16


class Schedule(NamedTuple):
    """Each record of either is: the output row, its entries' begin and end, its pieces' begin and end."""

    pieces: Tensor
    rows: Tensor


@triton.jit
def _extent(offsets: tl.tensor, row: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    begin = tl.load(offsets + row, row < size, other=0)
    return begin, tl.maximum(tl.load(offsets + row + 1, row < size, other=0) - begin, 0)


@triton.jit
def _priority(
    offsets: tl.tensor, row: tl.tensor, size: tl.tensor, PIECE: tl.constexpr, NEIGHBOURS: tl.constexpr
) -> tl.tensor:
    """Distinct among neighbours, and lowest past the last row."""
    _, length = _extent(offsets, row, size)
    work = tl.minimum(length // PIECE + length % PIECE, 1 << 20).to(tl.int32)
    return work * NEIGHBOURS - (row % NEIGHBOURS).to(tl.int32)


@triton.jit
def _store_records(table: tl.tensor, record: tl.tensor, numbers: tl.tuple, live: tl.tensor) -> None:
    for i in tl.static_range(5):
        tl.store(table + record * 5 + i, numbers[i].to(table.dtype.element_ty), live)


@triton.jit(do_not_specialize=["size", "piece_count"])
def schedule_kernel(
    offsets: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    piece_count: tl.tensor,
    pieces: tl.tensor,
    PIECE: tl.constexpr,
    NEIGHBOURS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    number, start = positions(NEIGHBOURS), tl.program_id(0).to(tl.int64) * NEIGHBOURS
    if start < size:
        priority, rank = (
            _priority(offsets, number, size, PIECE, NEIGHBOURS),
            tl.zeros((NEIGHBOURS,), tl.int32),
        )
        other = start
        while other < tl.minimum(start + NEIGHBOURS, size):
            theirs = _priority(offsets, other + tl.arange(0, AT_ONCE), size, PIECE, NEIGHBOURS)
            rank += tl.sum((theirs[:, None] > priority[None, :]).to(tl.int32), 0)
            other += AT_ONCE
        begin, length = _extent(offsets, number, size)
        first, count = begin // PIECE, length // PIECE
        record = (number, begin + count * PIECE, begin + length, first, first + count)
        _store_records(rows, start + rank, record, number < size)
    if start < piece_count:
        # A piece with this number, if there is one, holds this entry.
        row_begin, row_length = _extent(
            offsets, last_not_above(offsets, size, (number + 1) * PIECE - 1), size
        )
        is_used = number < row_begin // PIECE + row_length // PIECE
        at = number * PIECE + tl.where(is_used, row_begin % PIECE, 0)
        piece = (number, at, tl.where(is_used, at + PIECE, at), number, number)
        _store_records(pieces, number, piece, number < piece_count)


def _schedule(row: Axis) -> Schedule:
    counts = row.nnz // PIECE if row.size and row.stored is not None else 0, row.size
    dtype = index_dtype(max(row.size, row.nnz + PIECE))
    pieces, rows = (torch.empty((n, 5), dtype=dtype, device=row.device) for n in counts)
    launch(
        schedule_kernel,
        row.device,
        triton.cdiv(max(counts), _NEIGHBOURS),
        *(row.grouping.offsets, row.size, rows, len(pieces), pieces),
        PIECE=PIECE,
        NEIGHBOURS=_NEIGHBOURS,
        AT_ONCE=_COMPARED_AT_ONCE,
    )
    return Schedule(pieces, rows)


def schedule_of(row: Axis) -> Schedule:
    return row.derive("schedule", row, lambda: _schedule(row))
