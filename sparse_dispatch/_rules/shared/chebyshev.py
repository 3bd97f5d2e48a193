"""The largest difference between two rows: in a column that both store, or in one that only one does.

As for dense rows, NaN is skipped, and each difference that ties for the largest gets the whole gradient.
"""

import torch
from torch import Tensor

from sparse_dispatch._core.entries import take_rows
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._rules.shared.dense_ranks import dense_ranks


def _magnitudes(values: Tensor) -> tuple[Tensor, Tensor]:
    """Without a gradient, and zeros that have their gradient."""
    found = values.abs().masked_fill(values.isnan(), 0)
    return found.detach(), (found - found.detach()).masked_fill(found.isinf(), 0)


def _largest_unshared(own: Listing, shared: Tensor, other_row: Tensor, others: int) -> tuple[Tensor, Tensor]:
    """As `_magnitudes`, for each own row and each other one. They share the entries that are listed."""
    rows, row = own.shape[0], own.ids[0]
    # Each row ends in a zero that nothing shares.
    row = torch.cat([row.long(), torch.arange(rows, device=row.device)])
    sizes, slopes = _magnitudes(torch.cat([own.values, own.values.new_zeros(rows)]))
    count = row.size(0)
    tier = dense_ranks(row * count + dense_ranks(-sizes))  # by row, and then from the largest down
    tier_sizes = torch.zeros_like(sizes).index_put((tier,), sizes)
    tier_slopes = torch.zeros_like(slopes).index_add(0, tier, slopes)
    order = tier.argsort(stable=True)
    lengths = row.new_zeros(rows).index_add(0, row, torch.ones_like(row))
    starts = lengths.cumsum(0) - lengths

    # Count the leading entries of each row that are shared. The next one is the largest that is not.
    keys = (other_row * count + order.argsort()[shared]).sort().values
    other, place = keys // count, keys % count
    own_row, steps = row[order[place]], torch.arange(keys.size(0), device=row.device)
    first = torch.searchsorted(keys, other * count + starts[own_row])
    is_leading = place - starts[own_row] == steps - first
    skipped = row.new_zeros(rows, others).index_put((own_row, other), is_leading.long(), True)
    largest = tier[order[starts[:, None] + skipped]]

    pair = row[shared], other_row
    surplus = take_rows(slopes, shared) * (tier[shared] == largest[pair])
    return tier_sizes[largest], tier_slopes[largest].index_put(pair, -surplus, True)


def chebyshev_distances(left: Listing, right: Listing, i: Tensor, j: Tensor) -> Tensor:
    """Entry i[k] of the one lies in the column of entry j[k] of the other."""
    rows, others = left.shape[0], right.shape[0]
    row, other = left.ids[0][i].long(), right.ids[0][j].long()
    lefts, left_slopes = _largest_unshared(left, i, other, others)
    rights, right_slopes = (x.t() for x in _largest_unshared(right, j, row, rows))
    gaps, gap_slopes = _magnitudes(take_rows(left.values, i) - take_rows(right.values, j))
    found = (
        lefts.maximum(rights)
        .flatten()
        .scatter_reduce(0, row * others + other, gaps, "amax")
        .view(rows, others)
    )
    slopes = left_slopes * (lefts == found) + right_slopes * (rights == found)
    return found + slopes.index_put((row, other), gap_slopes * (gaps == found[row, other]), True)
