"""segment_reduce in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import evaluate
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.chunks import chunks


def segment_reduce(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Program,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    sums = x.new_zeros((row.size, x.size(1)), dtype=acc)
    for chunk in chunks(row.nnz, x.size(1)):
        terms = x[col.ids[chunk]].to(acc)
        if weights is not None:
            terms *= weights[chunk, None]
        sums.index_add_(0, row.ids[chunk].long(), terms)
    for output, result in zip(outputs, evaluate(epilogue, sums, operands), strict=True):
        output.copy_(result)
