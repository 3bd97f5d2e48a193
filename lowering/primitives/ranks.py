"""Where sorting each row of a matrix takes its elements. The entries are distinct, and in row-major order."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, sorting, streaming, total
from sparse_dispatch.lowering.kernels.reference.ranks import SortedRows
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.library import define

_MATRIX = "Tensor row, Tensor col, Tensor values, SymInt rows, SymInt columns, bool descending"


def _sorted(
    row: Tensor, col: Tensor, values: Tensor, rows: int, columns: int, descending: bool
) -> SortedRows:
    return SortedRows(
        row.long(),
        col.long(),
        values.byte() if values.itemsize == 1 and not values.is_signed() else values,
        (rows, columns),
        descending,
    )


def _columns_at(*arguments: Any) -> Tensor:
    *matrix, ranks = arguments
    count = matrix[3] * ranks.size(1)
    require_room("sort", f"{count:,} positions", 48 * count, ranks.device)
    return _sorted(*matrix).columns_at(ranks.long()).contiguous()


# For each row, the columns of the elements with these ranks, of which there is one row or one for each.
columns_at_ranks = define(
    f"columns_at_ranks({_MATRIX}, Tensor ranks) -> Tensor",
    _columns_at,
    lambda *arguments: arguments[6].new_empty((arguments[3], arguments[6].size(1)), dtype=torch.int64),
    needs_host=True,
)
ranks_of_entries = define(
    f"ranks_of_entries({_MATRIX}) -> Tensor",
    lambda *matrix: _sorted(*matrix).ranks(),
    lambda row, *_: row.new_empty(row.shape, dtype=torch.int64),
    needs_host=True,
)


@cost_of(columns_at_ranks, ranks_of_entries)
def _cost(result: Any, row: Any, col: Any, values: Any, *rest: Any) -> Cost:
    """One sort by value, and one by row."""
    return total([streaming(result, row, col, values), sorting(2 * row.shape[0])])
