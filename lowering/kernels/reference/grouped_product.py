"""grouped_product and grouped_outer in plain torch: one product for each type."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis


def _rows_by_type(types: Axis) -> Iterator[tuple[int, Tensor]]:
    offsets, order = types.grouping
    order = torch.arange(types.nnz, device=types.device) if order is None else order.long()
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield from enumerate(order.split(offsets.diff().tolist()) if types.size else ())


def grouped_product(types: Axis, x: Tensor, weights: Tensor, output: Tensor) -> None:
    for kind, rows in _rows_by_type(types):
        output.index_copy_(0, rows, x.index_select(0, rows) @ weights[kind])


def grouped_outer(types: Axis, x: Tensor, y: Tensor, output: Tensor) -> None:
    for kind, rows in _rows_by_type(types):
        torch.mm(x.index_select(0, rows).T, y.index_select(0, rows), out=output[kind])
