"""Sums. A result with at most one of several sparse dimensions left is dense, as `a @ ones` is."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._autograd import from_values, values_of
from sparse_dispatch._checks import wrap_dims
from sparse_dispatch._entries import coalesced, from_entries, sum_rows
from sparse_dispatch._layout import COO
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError

Dims = int | Sequence[int] | None


def _reduced_dims(name: str, a: Tensor, dim: Dims) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim
    return wrap_dims(name, listed, a.dim()) if listed else list(range(a.dim()))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wide_sum(
    a: SparseTensor, dims: list[int], keepdim: bool, dtype: torch.dtype, stay_sparse: bool
) -> Tensor:
    """The sum in the accumulation dtype of `dtype`."""
    if a.dtype == torch.bool or (_is_inexact(a.dtype) and not _is_inexact(dtype)):
        a = coalesced(a)  # the cast does not commute with adding duplicates
    pattern, values = a._pattern, values_of(a).to(dtype).to(accumulation_dtype(dtype))
    sparse_dims = len(pattern.shape)
    if dense := [dim - sparse_dims + 1 for dim in dims if dim >= sparse_dims]:
        values = values.sum(dense, keepdim, dtype=values.dtype)
    kept = [dim for dim in range(sparse_dims) if dim not in dims]
    if len(kept) == sparse_dims:
        return from_values(pattern, values)
    shape = [size if dim in kept else 1 for dim, size in enumerate(pattern.shape) if keepdim or dim in kept]
    if not kept:
        return values.sum(0, dtype=values.dtype).reshape((*shape, *values.shape[1:]))
    if len(kept) == 1 and not stay_sparse:
        sums = sum_rows(pattern.entries_along(kept[0]), values, pattern.shape[kept[0]])
        return sums.reshape((*shape, *values.shape[1:]))
    zeros = values.new_zeros(pattern.nnz, dtype=torch.int64)
    ids = [pattern.ids(dim) if dim in kept else zeros for dim in range(sparse_dims) if keepdim or dim in kept]
    return from_entries(COO, shape, ids, values)


def _sum_dtype(a: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (a.dtype if _is_inexact(a.dtype) else torch.int64)


@implements("sum")
def sum_(input: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype = _sum_dtype(input, dtype)
    return _wide_sum(input, _reduced_dims("sum", input, dim), keepdim, dtype, stay_sparse=False).to(dtype)


@implements("_sparse_sum")
def sparse_sum(input: SparseTensor, dim: Dims = None, *, dtype: Any = None) -> Tensor:
    """torch.sparse.sum, whose result stays sparse while a sparse dimension is left."""
    dtype = _sum_dtype(input, dtype)
    return _wide_sum(input, _reduced_dims("sum", input, dim), False, dtype, stay_sparse=True).to(dtype)


@implements("linalg_vector_norm")
def vector_norm(
    x: SparseTensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if dim is not None or keepdim:
        return NotImplemented
    values = values_of(coalesced(x)).flatten()
    if values.numel() < x.numel():
        values = torch.cat([values, values.new_zeros(1)])
    return torch.linalg.vector_norm(values, ord, dtype=dtype)


@implements("mean")
def mean(input: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dtype, dims = dtype or input.dtype, _reduced_dims("mean", input, dim)
    if not _is_inexact(dtype):
        raise OperandError(f"mean: needs a floating-point or complex dtype, not {dtype}")
    count = math.prod(input.size(d) for d in dims)
    return (_wide_sum(input, dims, keepdim, dtype, stay_sparse=False) / count).to(dtype)
