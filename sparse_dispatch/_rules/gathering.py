"""Reading elements at listed positions. The result is dense, as large as the index."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.operands import broadcast_shape, wrap_dim
from sparse_dispatch._core.pattern import unravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.indexing import require_integers
from sparse_dispatch._rules.shared.elementwise import as_dense
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.indices import chosen_ids
from sparse_dispatch.lowering.torch_internals import surely


def _checked(name: str, index: Tensor, size: int, dim: int, from_end: bool) -> Tensor:
    index = as_dense(index)
    if index.dtype == torch.bool:
        raise IndexError(f"{name}: an index must be int32 or int64, not {index.dtype}")
    require_integers(name, index)
    return chosen_ids(index.flatten(), size, dim, name, from_end).view(index.shape)  # type: ignore[no-any-return]


def _along(a: SparseTensor, dim: int, ids: Tensor) -> Tensor:
    """At the index's own position in the other dimensions, or at 0 where the tensor broadcasts."""

    def positions(other: int) -> Tensor:
        every = torch.arange(1 if surely(a.size(other) == 1) else ids.size(other), device=a.device)
        return every.view([-1 if d == other else 1 for d in range(a.dim())]).expand(ids.shape)

    return as_dense(a[tuple(ids if d == dim else positions(d) for d in range(a.dim()))])  # type: ignore[no-any-return]


@implements("gather")
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not (isinstance(input, SparseTensor) and input.dim()):
        return as_dense(input).gather(dim, as_dense(index), sparse_grad=sparse_grad)  # type: ignore[no-any-return]
    dim = wrap_dim("gather", dim, input.dim())
    if surely(index.numel() == 0):
        return input.new_zeros(index.shape)
    if input.dim() == 1 and not index.dim():
        return gather(input, 0, index.reshape(1)).squeeze(0)
    sizes = enumerate(zip(index.shape, input.shape, strict=False))
    if index.dim() != input.dim() or any(d != dim and surely(m > n) for d, (m, n) in sizes):
        raise OperandError(
            f"gather: an index of shape {tuple(index.shape)} does not fit a tensor of shape "
            f"{tuple(input.shape)} outside dimension {dim}"
        )
    return _along(input, dim, _checked("gather", index, input.size(dim), dim, False))


@implements("take")
def take(input: Tensor, index: Tensor) -> Any:
    if not (isinstance(input, SparseTensor) and input.dim()):
        return as_dense(input).take(as_dense(index))
    ids = _checked("take", index, input.numel(), 0, True)
    return as_dense(input[tuple(unravel(ids.flatten(), input.shape))]).view(ids.shape)


@implements("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if not (isinstance(input, SparseTensor) and input.dim()):
        return as_dense(input).take_along_dim(as_dense(indices), dim)
    if dim is None:
        return take(input, indices.flatten())
    if indices.dim() != input.dim():
        raise OperandError(
            f"take_along_dim: the tensor has {input.dim()} dimensions, and the indices {indices.dim()}"
        )
    dim = wrap_dim("take_along_dim", dim, input.dim())
    shape = broadcast_shape(
        "take_along_dim", [1 if d == dim else n for d, n in enumerate(input.shape)], indices.shape
    )
    return _along(input, dim, _checked("take_along_dim", indices, input.size(dim), dim, True).expand(shape))


@implements("embedding")
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """F.embedding. The rows of a sparse table stay sparse."""
    if not isinstance(weight, SparseTensor) or weight.dim() != 2 or max_norm or scale_grad_by_freq:
        return NotImplemented
    ids = _checked("embedding", input, weight.size(0), 0, False)
    rows = weight[ids].clone()
    if padding_idx is None or not rows.requires_grad:
        return rows
    if not -weight.size(0) <= padding_idx < weight.size(0):
        raise OperandError(f"embedding: padding_idx {padding_idx} is no row of a table with {weight.size(0)}")
    return rows.where((ids != padding_idx % weight.size(0)).unsqueeze(-1), rows.detach())
