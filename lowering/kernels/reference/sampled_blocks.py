"""sampled_blocks in plain torch."""

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.block_linear import block_products
from sparse_dispatch.lowering.kernels.reference.chunks import chunks


def sampled_blocks(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    _, height, breadth = output.shape
    left, right = p.t().unflatten(0, (row.size, height)), q.t().unflatten(0, (col.size, breadth))
    for chunk in chunks(row.nnz, max(height, breadth) * p.size(0)):
        output[chunk] = block_products(left[row.ids[chunk]], right[col.ids[chunk]].mT, acc)
