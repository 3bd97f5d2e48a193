"""How the rows of a pattern are shared between programs.

The front of a long row is cut into whole pieces. Pieces do not overlap, so each can be numbered by where it
begins, divided by its length. That takes no scan, and no size depends on the data: numbers that no row uses
are empty pieces. Neighbouring rows are then ordered by their work, so that those of one tile finish together.

A schedule is one flat table with a record for each row, and then one for each piece. A row's record is the
row, the begin and end of the entries that it sums itself, and the begin and end of its pieces. A piece's is
its number, the begin and end of its entries, and its row twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels import axis
from sparse_dispatch.lowering.kernels.axis import RECORD, Axis, schedule_dtype
from sparse_dispatch.lowering.kernels.triton.launch import cdiv, launch
from sparse_dispatch.lowering.kernels.triton.search import last_not_above, positions
from sparse_dispatch.lowering.torch_internals import surely

_NEIGHBOURS, _COMPARED_AT_ONCE = 256, 16
_MOST_LANES = 8  # the rows of most graphs are short


@triton.jit
def _extent(offsets: tl.tensor, row: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    begin = tl.load(offsets + row, row < size, other=0)
    return begin, tl.maximum(tl.load(offsets + row + 1, row < size, other=0) - begin, 0)


@triton.jit
def row_record(row: tl.tensor, begin: tl.tensor, length: tl.tensor, PIECE: tl.constexpr) -> tl.tuple:
    first, count = begin // PIECE, length // PIECE
    return row, begin + count * PIECE, begin + length, first, first + count


@triton.jit
def row_of_piece(offsets: tl.tensor, size: tl.tensor, number: tl.tensor, PIECE: tl.constexpr) -> tl.tensor:
    """A piece with this number, if there is one, holds the entry that is looked for."""
    return last_not_above(offsets, size, (number + 1) * PIECE - 1)


@triton.jit
def piece_record(
    number: tl.tensor, row: tl.tensor, begin: tl.tensor, length: tl.tensor, PIECE: tl.constexpr
) -> tl.tuple:
    is_used = number < begin // PIECE + length // PIECE
    at = number * PIECE + tl.where(is_used, begin % PIECE, 0)
    return number, at, tl.where(is_used, at + PIECE, at), row, row


@triton.jit
def read_record(table: tl.tensor, record: tl.tensor, live: tl.tensor) -> tl.tuple:
    at = table + record * 5
    row, begin = tl.load(at, live, other=0).to(tl.int64), tl.load(at + 1, live, other=0)
    end, first = tl.load(at + 2, live, other=0), tl.load(at + 3, live, other=0)
    return row, begin, end, first, tl.load(at + 4, live, other=0)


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
    piece_count: tl.tensor,
    table: tl.tensor,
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
        _store_records(table, start + rank, row_record(number, begin, length, PIECE), number < size)
    if start < piece_count:
        row = row_of_piece(offsets, size, number, PIECE)
        row_begin, row_length = _extent(offsets, row, size)
        piece = piece_record(number, row, row_begin, row_length, PIECE)
        _store_records(table, size + number, piece, number < piece_count)


def schedule(row: Axis) -> Tensor:
    offsets, pieces = row.grouping.offsets, row.piece_count
    table = offsets.new_empty((row.size + pieces) * RECORD, dtype=schedule_dtype(row.size, row.nnz))
    launch(
        schedule_kernel,
        row.device,
        0 if surely(row.size == 0) else cdiv(torch.sym_max(row.size, pieces), _NEIGHBOURS),
        *(offsets, row.size, pieces, table),
        PIECE=axis.PIECE,
        NEIGHBOURS=_NEIGHBOURS,
        AT_ONCE=_COMPARED_AT_ONCE,
    )
    return table


def lanes_for(columns: int) -> int:
    """How many threads share a row's entries, where its columns alone would not fill a warp."""
    return min(max(32 // columns, 1), _MOST_LANES)


def has_pieces(count: int) -> bool:
    """A compiled graph does not come to depend on a number of entries that varies."""
    return type(count) is not int or count > 0


def new_partials(like: Tensor, count: int, width: int, dtype: torch.dtype) -> Tensor:
    """A row for each piece. The compiler would ask whether a size that varies is 0 or 1."""
    return like.new_empty((count if type(count) is int else count + 2, width), dtype=dtype)
