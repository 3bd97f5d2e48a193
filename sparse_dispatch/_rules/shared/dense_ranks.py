"""Dense ranks: equal things share a number, and the numbers run from 0 without a gap."""

import torch
from torch import Tensor

from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing


def _run_ids(*keys: Tensor) -> Tensor:
    """Numbers the runs of equal neighbours."""
    starts = torch.stack([key != key.roll(1) for key in keys]).any(0)
    return (starts & (torch.arange(starts.size(0), device=starts.device) > 0)).cumsum(0)


def dense_ranks(values: Tensor) -> Tensor:
    ordered, order = values.sort()  # torch 2.11 traces `unique` with the wrong dtypes
    return order.scatter(0, order, _run_ids(ordered))


def dense_ranks_of_rows(matrix: Tensor) -> Tensor:
    """In lexicographic order.

    Each entry holds the rank of its block of columns, less that of a block of zeros, so absent blocks need
    no entry. Each round ranks the pairs of neighbouring blocks, until a block is a row.
    """
    (rows, columns), ids, values, _ = Listing.of(coalesced(Listing.of(matrix, 2).sparse(Format())))
    # A last entry, in a row of its own, shows the rank of zeros.
    row, col, keys = (
        torch.cat([x, x.new_full((1,), n)]) for x, n in zip((*ids, values), (rows, 0, 0), strict=True)
    )
    ranks, count = dense_ranks(keys), keys.size(0)
    for level in range(int(columns - 1).bit_length()):
        pair, side = _run_ids(row, col >> level + 1), (col >> level) & 1
        left, right = ranks.new_zeros(2, count).index_put((side, pair), ranks - ranks[-1])[:, pair]
        ranks = dense_ranks(left * 2 * count + right)
    return dense_ranks(ranks[-1].repeat(rows + 1).index_put((row,), ranks)[:-1])
