"""segment_argmax: for each row and column, the entry k whose weights[k] * x[col[k]] is greatest, or least."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.select import kernels_for
from sparse_dispatch.lowering.primitives.library import define_on_pattern
from sparse_dispatch.lowering.primitives.matrix import Entries, checked_weights, product_cost


def _implementation(
    row: Tensor | None,
    col: Tensor | None,
    layout: str,
    weights: Tensor | None,
    x: Tensor,
    rows: int,
    least: bool,
) -> Tensor:
    if x.dim() != 2:
        raise OperandError(f"segment_argmax: x must be a matrix, not {x.dim()}-D")
    axes = Entries(row, col, layout).axes(rows, x.size(0), x.device)
    weights = checked_weights("segment_argmax", weights, axes[0])
    dtypes = x.dtype, (x if weights is None else weights).dtype
    output = x.new_empty((rows, x.size(1)), dtype=torch.int64)
    if output.numel():
        kernels, acc = kernels_for(x.device, dtypes), accumulation_dtype(*dtypes)
        kernels.segment_argmax(*axes, weights, as_rows(x), -1 if least else 1, acc, output)
    return output


def _fake(row: Any, col: Any, layout: str, weights: Any, x: Tensor, rows: int, least: bool) -> Tensor:
    return x.new_empty((rows, x.size(1)), dtype=torch.int64)


OPERATOR = define_on_pattern(
    "segment_argmax(Tensor? row, Tensor? col, str layout, Tensor? weights, Tensor x, SymInt rows, bool least)"
    " -> Tensor",
    _implementation,
    _fake,
)


def segment_argmax(
    entries: Entries, weights: Tensor | None, x: Tensor, rows: int, least: bool = False
) -> Tensor:
    """The first of equal entries wins, and NaN beats everything. An empty row gives the number of entries."""
    found: Tensor = OPERATOR(
        *entries, weights if weights is None else weights.detach(), x.detach(), rows, least
    )
    return found


@cost_of(OPERATOR)
def _cost(result: Any, *arguments: Any) -> Cost:
    """A comparison stands in place of each addition."""
    return product_cost(result, *arguments[:6])
