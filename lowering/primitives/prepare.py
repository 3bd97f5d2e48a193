"""prepare: a graph's index argument as owned indices; see Note [Owned and borrowed indices].

The kernels that take its result check nothing, and share its groupings. It may be memory that is kept between
calls, so Inductor must not reuse it, and only those kernels may read it.
"""

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import cost_of, streaming
from sparse_dispatch.lowering.kernels.index_checks import checked_axis
from sparse_dispatch.lowering.kernels.ownership import axis_of, owned_with
from sparse_dispatch.lowering.primitives.edge_program import OFFSETS, WRAPPING_IDS
from sparse_dispatch.lowering.primitives.library import define


def _implementation(
    indices: Tensor, form: str, size: int, nnz: int, name: str, dtype: torch.dtype, may_keep: bool
) -> Tensor:
    flat = indices if indices.dim() == 1 else indices.flatten()
    arguments = flat, size, nnz, form == OFFSETS, name, form == WRAPPING_IDS
    if may_keep:
        axis = axis_of(*arguments)
    else:
        axis = checked_axis(*arguments, wait=False)
        axis.shares_derived = False
    return owned_with(axis, axis.stored_as(dtype))


# Unless it `may_keep`, nothing but its result outlives it, as Inductor's CUDA graphs need.
OPERATOR = define(
    "prepare(Tensor indices, str form, SymInt size, SymInt nnz, str name, ScalarType dtype, bool may_keep)"
    " -> Tensor",
    _implementation,
    lambda indices, form, size, nnz, name, dtype, may_keep: indices.new_empty(indices.numel(), dtype=dtype),
)
cost_of(OPERATOR)(streaming)
