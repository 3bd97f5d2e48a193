"""Attention under a sparse mask."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.operands import broadcast_shape, differ, same_device, same_shape
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import operands_of
from sparse_dispatch._rules.shared.broadcast import before_broadcast, broadcast
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.attention import attention
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous, surely

NAME = "scaled_dot_product_attention"


def _with_heads_of(query: Tensor, x: Tensor) -> Tensor:
    if min(query.dim(), x.dim()) < 3 or query.size(-3) % x.size(-3):
        raise OperandError(
            f"{NAME}: the heads of {tuple(x.shape)} do not divide those of {tuple(query.shape)}"
        )
    return x.repeat_interleave(query.size(-3) // x.size(-3), -3)


def _check(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> None:
    shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
    if min(x.dim() for x in (query, key, value)) < 2:
        raise OperandError(f"{NAME}: query, key and value must be at least 2-D, not {shapes}")
    if differ(query.size(-1), key.size(-1)) or differ(key.size(-2), value.size(-2)):
        raise OperandError(f"{NAME}: query, key and value of shapes {shapes} do not fit")
    if query.dtype not in FLOATS:
        raise OperandError(f"{NAME}: needs a floating-point dtype, not {query.dtype}")
    if not 0 <= dropout <= 1:
        raise OperandError(f"{NAME}: dropout_p must be between 0 and 1, not {dropout}")


def _as_matrix(mask: SparseTensor, own: list[int], causal: bool) -> tuple[Entries, Tensor]:
    """With the matrices of its `own` batch dimensions along the diagonal."""
    pattern, allowed = mask._pattern, mask._stored
    if len(pattern.shape) == 2 and not causal:
        return pattern.entries, allowed
    *batch, row, col = pattern.coordinates()
    ids, sizes = [batch[dim] for dim in own], [mask.size(dim) for dim in own]
    entries = Entries(
        ravel([*ids, row], [*sizes, mask.size(-2)]), ravel([*ids, col], [*sizes, mask.size(-1)])
    )
    return entries, allowed & (col <= row) if causal else allowed


@implements(NAME)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A float mask is a bias, under which absent entries take part too. That is dense work."""
    if not isinstance(attn_mask, SparseTensor) or attn_mask.dtype != torch.bool:
        return NotImplemented
    if any(isinstance(x, SparseTensor) for x in (query, key, value)):
        return NotImplemented
    (query, key), (_, value) = operands_of(NAME, query, key), operands_of(NAME, query, value)
    same_device(NAME, query, attn_mask)
    _check(query, key, value, dropout_p)
    if enable_gqa:
        key, value = _with_heads_of(query, key), _with_heads_of(query, value)
    batch = broadcast_shape(NAME, broadcast_shape(NAME, query.shape[:-2], key.shape[:-2]), value.shape[:-2])
    matrix = query.size(-2), key.size(-2)
    if not same_shape(broadcast_shape(NAME, attn_mask.shape, (*batch, *matrix)), (*batch, *matrix)):
        raise OperandError(
            f"{NAME}: a mask of shape {tuple(attn_mask.shape)} does not fit {(*batch, *matrix)}"
        )
    mask = before_broadcast(attn_mask)
    mask = coalesced(broadcast(with_sparse_dims(mask, mask.dim()), (*mask.shape[:-2], *matrix)))
    own = [dim for dim in range(mask.dim() - 2) if not surely(mask.size(dim) == 1)]
    entries, allowed = _as_matrix(mask, own, is_causal)

    # The batch dimensions that share a pattern are the heads.
    rows = [*(dim + len(batch) + 2 - mask.dim() for dim in own), len(batch)]
    order = [*rows, *(dim for dim in range(len(batch)) if dim not in rows), len(batch) + 1]
    q, k, v = (x.expand(*batch, *x.shape[-2:]).permute(order) for x in (query, key, value))
    heads = math.prod(q.shape[len(rows) : -1])
    shape = (*q.shape[:-1], v.size(-1))
    q, k, v = (x.reshape(math.prod(x.shape[: len(rows)]), heads, x.size(-1)) for x in (q, k, v))
    scale = max(query.size(-1), 1) ** -0.5 if scale is None else scale
    out = attention(entries, allowed, q, k, v, scale, dropout_p).view(shape)
    out = out.permute([order.index(dim) for dim in range(len(order))])
    if query.dim() == out.dim() == 4 and is_surely_contiguous(query.transpose(1, 2)):
        return out.transpose(1, 2).contiguous().transpose(1, 2)  # as stock, so that the heads can be joined
    return out.contiguous()
