"""The stable sort of each row of a matrix, in which absent entries are zeros, without listing those."""

import torch
from torch import Tensor


class SortedRows:
    """Of distinct entries in row-major order. NaN is the greatest value, as in `torch.sort`."""

    def __init__(self, row: Tensor, col: Tensor, values: Tensor, shape: tuple[int, int], descending: bool):
        (rows, self._columns), self._all = shape, (row, col)
        self._kept = kept = (values != 0).nonzero().squeeze(1)
        self._row, self._col, values = row[kept], col[kept], values[kept]
        by_value = values.argsort(stable=True, descending=descending)
        self._order = by_value[self._row[by_value].argsort(stable=True)]
        self._precedes_zeros = (values < 0) != descending
        counts = self._row.bincount(minlength=rows)
        self._starts, self._zeros = counts.cumsum(0) - counts, self._columns - counts
        self._before = self._row[self._precedes_zeros].bincount(minlength=rows)
        self._places = torch.arange(len(kept), device=row.device) - self._starts[self._row]

    def columns_at(self, ranks: Tensor) -> Tensor:
        """Where the elements of these ranks are. `ranks` has a row for each row, or one for all."""
        starts, zeros, before = (x[:, None] for x in (self._starts, self._zeros, self._before))
        nth, rows = ranks - before, torch.arange(len(starts), device=ranks.device)[:, None]
        # The n-th zero lies behind each entry that has at most n zeros before it.
        keys = self._row * self._columns + self._col - self._places
        zero = nth + torch.searchsorted(keys, rows * self._columns + nth, right=True) - starts
        is_zero, entry = (nth >= 0) & (nth < zeros), starts + torch.where(nth < 0, ranks, ranks - zeros)
        in_order = torch.cat([self._col[self._order], self._col.new_zeros(1)])
        return torch.where(is_zero, zero, in_order[entry.masked_fill(is_zero, -1)])

    def ranks(self) -> Tensor:
        """Of each entry, stored zeros included."""
        row, col = self._all
        nonzeros = torch.zeros_like(row).index_fill_(0, self._kept, 1)
        ranks = self._before[row] + col - (nonzeros.cumsum(0) - self._starts[row])
        skipped = self._zeros[self._row].masked_fill(self._precedes_zeros[self._order], 0)
        return ranks.index_put_((self._kept[self._order],), self._places + skipped)
