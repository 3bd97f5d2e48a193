"""How the rows of a pattern are shared between programs."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis
from sparse_dispatch.lowering.dtypes import index_dtype

PIECE = 128  # entries


class Schedule(NamedTuple):
    """Each line of either is: the output row, its entries' begin and end, its pieces' begin and end."""

    pieces: Tensor
    rows: Tensor


def _schedule(row: Axis) -> Schedule:
    offsets = row.grouping.offsets.long()
    begin, lengths = offsets[:-1], offsets.diff()
    counts = lengths // PIECE
    last = counts.cumsum(0)
    first, owner = last - counts, torch.repeat_interleave(counts)
    piece = torch.arange(owner.numel(), device=row.device)
    piece_begin = begin[owner] + (piece - first[owner]) * PIECE
    pieces = torch.stack([piece, piece_begin, piece_begin + PIECE, piece, piece], 1)
    longest_first = (counts + lengths % PIECE).argsort(descending=True, stable=True)
    rows = torch.stack(
        [torch.arange(row.size, device=row.device), begin + counts * PIECE, offsets[1:], first, last], 1
    )
    dtype = index_dtype(max(row.size, row.nnz + PIECE))
    return Schedule(pieces.to(dtype), rows[longest_first].to(dtype))


def schedule_of(row: Axis) -> Schedule:
    return row.derive("schedule", row, lambda: _schedule(row))
