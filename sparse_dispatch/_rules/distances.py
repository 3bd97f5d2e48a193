"""Distances and angles between vectors, in time that follows the entries which they share."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.entries import coalesced, take_rows
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import broadcast_shape, differ, same_device, wrap_dim
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.reductions import root
from sparse_dispatch._rules.shared.broadcast import lifted
from sparse_dispatch._rules.shared.chebyshev import chebyshev_distances
from sparse_dispatch._rules.shared.elementwise import as_dense, result_shape
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.group import match
from sparse_dispatch.lowering.primitives.indices import true_positions

_CANCELLED = 1e-3  # a sum this much smaller than its terms is taken again, from the differences


def _powers(x: Tensor, p: float) -> Tensor:
    return x.square() if p == 2 else root(x.abs(), 1 / p) if p else x.abs().masked_fill(x != 0, 1)


def _sums_of_powers(x: Tensor, p: float) -> Tensor:
    if not isinstance(x, SparseTensor):
        return _powers(x, p).sum(1)
    _, (row, _), values, _ = Listing.of(coalesced(x), 2)
    return values.new_zeros(x.size(0)).index_add(0, row, _powers(values, p))


def _matches(x: Tensor, y: Tensor) -> tuple[Listing, Listing, Tensor, Tensor]:
    """The entries of both, and the pairs of them that lie in one column."""
    left, right = (Listing.of(coalesced(t) if isinstance(t, SparseTensor) else t, 2) for t in (x, y))
    i, j = match(left.ids[1:], right.ids[1:], left.shape[1:])
    return left, right, i, j


def _overlaps(x: Tensor, y: Tensor, p: float) -> Tensor:
    """What the columns that two rows share take away from the sum of their own powers."""
    if p == 2:
        return 2 * as_dense(x @ y.t())  # type: ignore[no-any-return]
    left, right, i, j = _matches(x, y)
    a, b = take_rows(left.values, i), take_rows(right.values, j)
    terms = _powers(a, p) + _powers(b, p) - _powers(a - b, p)
    return terms.new_zeros(x.size(0), y.size(0)).index_put((left.ids[0][i], right.ids[0][j]), terms, True)


def _between_rows(x: Tensor, y: Tensor, p: float) -> Tensor:
    require_room("cdist", f"{x.size(0)} x {y.size(0)} distances", x.size(0) * y.size(0) * 32, x.device)
    if math.isinf(p):
        return chebyshev_distances(*_matches(x, y))
    apart = _sums_of_powers(x, p)[:, None] + _sums_of_powers(y, p)
    sums = apart - _overlaps(x, y, p)
    i, j = true_positions(~(sums >= _CANCELLED * apart)).unbind()
    sums = sums.index_put((i, j), _sums_of_powers(x[i] - y[j], p))
    return root(sums, p) if p else sums


@implements("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    if min(x1.dim(), x2.dim()) < 2 or differ(x1.size(-1), x2.size(-1)):
        raise OperandError(
            f"cdist: shapes {tuple(x1.shape)} and {tuple(x2.shape)} are not rows of one length"
        )
    if x1.dtype != x2.dtype or not x1.is_floating_point() or p < 0:
        raise OperandError(
            f"cdist: needs one floating-point dtype and p >= 0, not {x1.dtype}, {x2.dtype} and {p}"
        )
    same_device("cdist", x1, x2)
    if x1.dim() == x2.dim() == 2:
        return _between_rows(x1.double(), x2.double(), p).to(x1.dtype)
    batch = broadcast_shape("cdist", x1.shape[:-2], x2.shape[:-2])
    if not batch[0]:
        return x1.new_zeros(*batch, x1.size(-2), x2.size(-2))
    x1, x2 = (lifted(x, len(batch) + 2) for x in (x1, x2))
    return torch.stack([torch.cdist(x1[n % len(x1)], x2[n % len(x2)], p) for n in range(batch[0])])


@implements("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    shape, dtype = result_shape("cosine_similarity", (x1, x2)), torch.promote_types(x1.dtype, x2.dtype)
    if not dtype.is_floating_point:
        raise OperandError(f"cosine_similarity: needs a floating-point dtype, not {dtype}")
    if not shape:
        return F.cosine_similarity(as_dense(x1), as_dense(x2), dim, eps)
    dim = wrap_dim("cosine_similarity", dim, len(shape))

    def unit(x: Tensor) -> Tensor:
        x = lifted(x.to(accumulation_dtype(dtype)), len(shape))
        return F.normalize(x.expand(*x.shape[:dim], shape[dim], *x.shape[dim + 1 :]), dim=dim, eps=eps)

    return (unit(x1) * unit(x2)).sum(dim).to(dtype)


@implements("dist")
def dist(input: Tensor, other: Tensor, p: float = 2) -> Any:
    return torch.linalg.vector_norm(input - other, p)


@implements("linalg_vecdot")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    wide = accumulation_dtype(x.dtype)
    return (x.conj().to(wide) * y.to(wide)).sum(dim).to(x.dtype)


@implements("kl_div")
def kl_div(
    input: Tensor, target: Tensor, reduction: Any = "mean", log_target: bool = False, **older: Any
) -> Any:
    if reduction not in ("batchmean", "mean", "sum", "none") or any(x is not None for x in older.values()):
        return NotImplemented
    dtype = torch.promote_types(input.dtype, target.dtype)
    input, target = (x.to(accumulation_dtype(dtype)) for x in (input, target))
    losses = target.exp() * (target - input) if log_target else -torch.special.entr(target) - target * input
    if reduction == "batchmean":
        return (losses.sum() / math.prod(input.shape[:1])).to(dtype)
    return (losses if reduction == "none" else getattr(losses, reduction)()).to(dtype)


def _register_loss(name: str, penalty: Any) -> None:
    @implements(name)
    def loss(input: Tensor, target: Tensor, reduction: Any = "mean", **older: Any) -> Any:
        if reduction not in ("mean", "sum", "none") or any(x is not None for x in older.values()):
            return NotImplemented
        dtype = torch.promote_types(input.dtype, target.dtype)
        losses = penalty(input.to(accumulation_dtype(dtype)) - target.to(accumulation_dtype(dtype)))
        return (losses if reduction == "none" else getattr(losses, reduction)()).to(dtype.to_real())


_register_loss("mse_loss", torch.square)
_register_loss("l1_loss", torch.abs)
