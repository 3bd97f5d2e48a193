"""sampled_dot in plain torch."""

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.chunks import chunks


def sampled_dot(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    for chunk in chunks(row.nnz, p.size(1)):
        output[chunk] = (p[row.ids[chunk]].to(acc) * q[col.ids[chunk]].to(acc)).sum(1)
