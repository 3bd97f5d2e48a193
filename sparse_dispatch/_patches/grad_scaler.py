"""GradScaler unscales a sparse gradient through `_values()`, which only COO has, and which may wait."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.layout import COO
from sparse_dispatch._core.table_gradient import hold, pending_on_gpu
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import GRAD_SCALER
from sparse_dispatch._patches.patching import Function, calling, patch, wrapping
from sparse_dispatch.lowering.torch_internals import count_as_written


def _stand_in(p: Any, allow_fp16: bool) -> Any:
    """A parameter whose gradient is dense, and is the memory of the values of this one's."""
    grad = getattr(p, "grad", None)
    if not isinstance(grad, SparseTensor) or (grad.dtype == torch.float16 and not allow_fp16):
        return p
    if pending := pending_on_gpu(grad):
        sums = pending.padded_sums()
        values = sums.x.clone() if sums is pending.parts[0] else sums.x  # other tensors may share terms
        hold(grad, pending.holding(sums._replace(x=values)))
    elif grad.layout != COO:
        values = grad._stored
        count_as_written(grad)
    else:
        return p
    stand_in: Tensor = values.detach()
    stand_in.grad = values
    return stand_in


def _unscale(
    stock: Function, scaler: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool
) -> Any:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(type(getattr(p, "grad", None)) is SparseTensor for p in parameters):
        with torch.no_grad():
            optimizer = SimpleNamespace(
                param_groups=[{"params": [_stand_in(p, allow_fp16) for p in parameters]}]
            )
    return stock(scaler, optimizer, inv_scale, found_inf, allow_fp16)


def install() -> None:
    patch(GRAD_SCALER, lambda: wrapping(GRAD_SCALER, calling, unscale_grads_=_unscale))
