"""packed_linear in plain torch."""

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.packing import HEADER, packed_words
from sparse_dispatch.lowering.kernels.reference.block_linear import block_linear


def packed_linear(
    packed: Tensor, blocks: Tensor, x: Tensor, bias: Tensor | None, activation: Program, output: Tensor
) -> bool:
    """Whether the pattern fits the operands."""
    count, height, breadth = blocks.shape
    rows, columns = output.size(1) // height, x.size(1) // breadth
    if packed[:3].tolist() != [rows, columns, count] or len(packed) != packed_words(rows, columns, count):
        return False
    offsets, ids = packed[HEADER : HEADER + rows + 1], packed[HEADER + rows + 1 :].view(torch.int16)
    row = Axis(offsets, rows, count, x.device, compressed=True)
    col = Axis(ids[:count].int() & 0xFFFF, columns, count, x.device)
    block_linear(row, col, blocks, x, bias, accumulation_dtype(x.dtype), output, activation)
    return True
