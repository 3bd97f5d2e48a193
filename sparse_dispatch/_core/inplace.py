"""Writing a result into an existing tensor."""

from typing import Any, cast

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import record_overwrite, tracks_gradient, values_of
from sparse_dispatch._core.entries import in_format, to_dense
from sparse_dispatch._core.fallback import NotTraceable
from sparse_dispatch._core.layout import COO, is_sparse
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import is_traced, is_transformed, surely


def _overwrite_sparse(name: str, target: SparseTensor, result: Tensor) -> None:
    if not isinstance(result, SparseTensor):
        raise OperandError(f"{name}: the result is dense and cannot be written into a sparse tensor")
    if target.is_leaf and tracks_gradient(target):
        raise RuntimeError(f"{name}: a leaf tensor that requires grad cannot be changed in place")
    result = cast(SparseTensor, result.to(target.dtype))
    result = in_format(with_sparse_dims(result, target._sparse_dims), target._pattern.format)
    contents, values = target._contents, values_of(result).to(target._stored)
    same_pattern = result._pattern.same_as(contents.pattern)
    if contents.is_graph_input and (not same_pattern or tracks_gradient(target) or tracks_gradient(values)):
        raise NotTraceable(f"{name} changes the pattern or the history of a graph's sparse input")
    if same_pattern and not is_transformed(values):
        contents.values.copy_(values.detach())
    else:
        contents.pattern, contents.values = result._pattern.to(values.device), values.detach().clone()
    record_overwrite(target, values)


def _overwrite_native(name: str, target: Tensor, result: Tensor) -> Tensor:
    if tracks_gradient(target) or tracks_gradient(result):
        raise NotImplementedError(
            f"{name}: no gradient can pass through a write into a native tensor; wrap it"
        )
    wrapped: Any = wrap_tensor(target).clone()
    _overwrite_sparse(name, wrapped, result)
    native = unwrap_tensor(wrapped)
    return (target if target.layout == COO else target.resize_as_sparse_(native)).copy_(native)


def overwrite(name: str, target: Tensor, result: Tensor) -> Tensor:
    """Differentiable. Checks everything before it changes anything."""
    pairs = zip(result.shape, target.shape, strict=False)
    if result.dim() != target.dim() or any(surely(a != b) for a, b in pairs):
        raise OperandError(
            f"{name}: a result of shape {tuple(result.shape)} does not fit a tensor of shape "
            f"{tuple(target.shape)}"
        )
    if name != "copy_" and not torch.can_cast(result.dtype, target.dtype):
        raise OperandError(f"{name}: a {result.dtype} result cannot be written into a {target.dtype} tensor")
    if isinstance(target, SparseTensor):
        _overwrite_sparse(name, target, result)
        return target
    if is_sparse(target):
        return _overwrite_native(name, target, result)
    return target.copy_(to_dense(result) if isinstance(result, SparseTensor) else result)


def become(name: str, target: Tensor, result: Tensor) -> Tensor:
    """Takes on the shape and the layout of the result too."""
    if tracks_gradient(target) or tracks_gradient(result):
        raise NotImplementedError(f"{name}: no gradient can pass through a change of shape in place")
    if isinstance(target, SparseTensor) and is_traced(target._stored):
        raise NotTraceable(f"{name} changes the shape of a sparse tensor in place")
    target.data = result
    return target


def write_out(name: str, target: Tensor, result: Tensor) -> Tensor:
    """As `out=` does, which gives an empty tensor the shape that it needs."""
    if target.numel() == 0 and target.shape != result.shape and torch.can_cast(result.dtype, target.dtype):
        if not is_sparse(target):
            target.resize_(result.shape)
        elif isinstance(target, SparseTensor) and isinstance(result, SparseTensor):
            result = in_format(result, target._pattern.format.fitting(result._pattern.shape))
            return become(name, target, result.to(target, copy=True))
    return overwrite(name, target, result)
