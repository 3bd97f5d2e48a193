"""The products of `torch.sparse` in which only stored entries take part."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.operands import broadcast_shape
from sparse_dispatch._core.pattern import Pattern, ravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import check_shapes, matmul, operands_of, plus_term
from sparse_dispatch._rules.shared.broadcast import broadcast, target_shape
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.primitives.segment_argmax import segment_argmax
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce


def _rows_of(x: Tensor, batch_ids: list[Tensor], ids: Tensor) -> tuple[Tensor, Tensor]:
    """A batch of matrices as one, and each entry's row in it. The batch may broadcast."""
    own = batch_ids[len(batch_ids) - (x.dim() - 2) :]
    kept = [t * (size > 1) for t, size in zip(own, x.shape, strict=False)]
    return x.reshape(math.prod(x.shape[:-1]), x.size(-1)), ravel([*kept, ids], x.shape[:-1])


def dots_at(pattern: Pattern, p: Tensor, q: Tensor) -> Tensor:
    if len(pattern.shape) == 2:
        return sampled_dot(pattern.entries, p, q, accumulation_dtype(p.dtype))
    *batch, row, col = pattern.coordinates()
    (p, row), (q, col) = _rows_of(p, batch, row), _rows_of(q, batch, col)
    return sampled_dot(Entries(row, col), p, q, accumulation_dtype(p.dtype))


@implements("sparse_sampled_addmm")
def sampled_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    name = "sampled_addmm"
    if not isinstance(input, SparseTensor) or any(
        isinstance(x, SparseTensor) or x.dim() < 2 for x in (mat1, mat2)
    ):
        raise OperandError(f"{name}: needs a sparse tensor and two dense ones of at least 2 dimensions")
    check_shapes(name, mat1, mat2, None)
    mat1, mat2 = operands_of(name, mat1, mat2)
    input, _ = operands_of(name, input, mat1)
    batch = broadcast_shape(name, broadcast_shape(name, mat1.shape[:-2], mat2.shape[:-2]), input.shape[:-2])
    shape = target_shape(name, input.shape, (*batch, mat1.size(-2), mat2.size(-1)))
    a = coalesced(broadcast(with_sparse_dims(input, input.dim()), shape))  # type: ignore[arg-type]
    values = dots_at(a._pattern, mat1, mat2.mT)
    if (beta, alpha) != (0, 1) or tracks_gradient(a):
        values = plus_term(name, values_of(a), values, beta, alpha)
    return from_values(a._pattern, values.to(a.dtype))


@implements("_sparse_mm")
def sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Tensor:
    """A row with no entries gives zeros. The first of equal terms takes the gradient."""
    if reduce not in ("sum", "mean", "amax", "max", "amin", "min"):
        raise OperandError(f"mm: reduce must be sum, mean, amax or amin, not {reduce!r}")
    check_shapes("mm", sparse, dense, (2, 2))
    if reduce == "sum":
        return matmul(sparse, dense)
    if not isinstance(sparse, SparseTensor) or isinstance(dense, SparseTensor):
        raise OperandError(f"mm: reduce={reduce!r} needs a sparse matrix and then a dense one")
    sparse, x = operands_of("mm", sparse, dense)
    a, wide = coalesced(with_sparse_dims(sparse, 2)), accumulation_dtype(x.dtype)  # type: ignore[arg-type]
    pattern, values, rows = a._pattern, values_of(a), a.size(0)
    if reduce == "mean":
        ones = torch.ones(pattern.nnz, dtype=wide.to_real(), device=x.device)
        counts = segment_reduce(pattern.entries_along(0), None, ones, rows).clamp_min(1)
        return (segment_reduce(pattern.entries, values, x, rows, wide) / counts[:, None]).to(x.dtype)
    winners = segment_argmax(pattern.entries, values, x, rows, least=reduce.endswith("min"))
    # An empty row points past the entries, at a zero of each operand.
    sources = torch.cat([pattern.ids(1), winners.new_full((1,), x.size(0))])[winners]
    weights = F.pad(values.to(wide), (0, 1)).gather(0, winners.flatten()).view(winners.shape)
    return (weights * F.pad(x.to(wide), (0, 0, 0, 1)).gather(0, sources)).to(x.dtype)
