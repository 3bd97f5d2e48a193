"""Short ways for what clipping does to the gradient of each table, where the rules outlast a whole step."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.inplace import record_write
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.registry import SHORTCUTS, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.kernels.select import runs_cpp_on
from sparse_dispatch.lowering.primitives.library import can_skip_operators


def _summed_rows(a: Any) -> Tensor | None:
    """Of a table's gradient on the CPU. A GPU keeps it pending; see Note [Pending gradients]."""
    if type(a) is not SparseTensor or not (contents := a._contents).is_table_gradient or tracks_gradient(a):
        return None
    if contents.pending and not runs_cpp_on(contents.pending.device):  # type: ignore[attr-defined]
        return None
    values, pattern = contents.values, contents.pattern
    is_plain = values.dtype in (torch.float32, torch.float64) and can_skip_operators(values)
    return values if is_plain and pattern.coalesced and not pattern.borrowed else None


@implements("linalg_vector_norm", table=SHORTCUTS)
def vector_norm(a: Any, ord: Any = 2, *rest: Any) -> Tensor | None:
    if rest or type(ord) not in (int, float) or not 0 < ord < math.inf or (values := _summed_rows(a)) is None:
        return None
    return torch.linalg.vector_norm(values, ord)  # type: ignore[no-any-return]


@implements("mul_", table=SHORTCUTS)
def mul_(a: Any, factor: Any) -> Tensor | None:
    is_plain = type(factor) is Tensor and not is_sparse(factor) and can_skip_operators(factor)
    if (
        not (is_plain and not factor.dim() and factor.is_floating_point())
        or (values := _summed_rows(a)) is None
    ):
        return None
    values.mul_(factor)
    record_write(a)
    return a  # type: ignore[no-any-return]
