"""block_linear in plain torch."""

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import IDENTITY, evaluate
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.chunks import chunks


def block_products(left: Tensor, right: Tensor, acc: torch.dtype) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return torch.bmm(left.to(acc), right.to(acc))


def block_linear(
    row: Axis,
    col: Axis,
    blocks: Tensor,
    x: Tensor,
    bias: Tensor | None,
    acc: torch.dtype,
    output: Tensor,
    activation: Program = IDENTITY,
) -> None:
    samples, (_, height, breadth) = x.size(0), blocks.shape
    features = x.t().unflatten(0, (col.size, breadth))
    sums = x.new_zeros((row.size, height, samples), dtype=acc)
    for chunk in chunks(row.nnz, max(height, breadth) * samples):
        sums.index_add_(
            0, row.ids[chunk].long(), block_products(blocks[chunk], features[col.ids[chunk]], acc)
        )
    sums = sums.flatten(0, 1).t()
    output.copy_(evaluate(activation, sums if bias is None else sums + bias, ())[0])
