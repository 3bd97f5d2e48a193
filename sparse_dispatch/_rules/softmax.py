"""Softmax. That of `torch.sparse` leaves absent entries out; the usual one counts them, and is dense."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import to_dense
from sparse_dispatch._core.layout import COO
from sparse_dispatch._core.operands import wrap_dim
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.slices import Slices
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.segment_softmax import segment_softmax
from sparse_dispatch.lowering.torch_internals import surely

_MOST_SLICES = 1 << 24


def _of_stored(
    log: bool, input: SparseTensor, dim: int, dtype: Any = None, half_to_float: bool = False
) -> Tensor:
    name = "log_softmax" if log else "softmax"
    dtype = (
        dtype if isinstance(dtype, torch.dtype) else torch.float32 if dtype or half_to_float else input.dtype
    )
    if not dtype.is_floating_point:
        raise OperandError(f"{name}: needs a floating-point dtype, not {dtype}")
    dims = [wrap_dim(name, dim, max(input.dim(), 1))][: input.dim()]
    # COO may have far more slices than entries, so then only those in use count.
    is_vast = input._pattern.layout == COO and any(surely(n > _MOST_SLICES) for n in input._pattern.shape)
    # A new tensor forgets any broadcast.
    slices = Slices(from_values(input._pattern, values_of(input).to(dtype)), dims, stay_sparse=is_vast)
    if slices.entries is not None and surely(slices.values.size(1) == 1):
        x = slices.values.flatten(1)
        return slices.like_source(segment_softmax(slices.entries, x, slices.count, log))
    values = slices.values.to(accumulation_dtype(dtype))
    shifted = values - slices.each(slices.scattered(values.detach(), "amax"))
    totals = slices.each(slices.total(powers := shifted.exp()))
    return slices.like_source((shifted - totals.log() if log else powers / totals).to(dtype))


implements("_sparse_softmax")(functools.partial(_of_stored, False))
implements("_sparse_log_softmax")(functools.partial(_of_stored, True))


def _register_dense(name: str, function: Any) -> None:
    @implements(name, f"special_{name}")
    def rule(input: SparseTensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
        result: Tensor = function(to_dense(input), dim, dtype=dtype)
        return result


_register_dense("softmax", F.softmax)
_register_dense("log_softmax", F.log_softmax)
