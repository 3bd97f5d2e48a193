"""pack_pattern in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis, strictly_increasing
from sparse_dispatch.lowering.kernels.packing import bitmask_words


def pack_pattern(row: Axis, col: Axis) -> Tensor:
    offsets, in_a_row = row.grouping.offsets.int(), -(-col.size // 32)
    ids = F.pad(col.ids, (0, row.nnz % 2)).short()
    bitmask = offsets.new_zeros(bitmask_words(row.size, col.size, row.nnz))
    has_bitmask = len(bitmask) == row.size * in_a_row and strictly_increasing([row, col])
    if has_bitmask:
        bitmask.index_add_(0, row.ids.long() * in_a_row + col.ids // 32, (1 << col.ids.long() % 32).int())
    header = offsets.new_tensor([row.size, col.size, row.nnz, has_bitmask])
    return torch.cat([header, offsets, ids.view(torch.int32), bitmask])
