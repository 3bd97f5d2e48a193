"""Norms of vectors, and those of matrices that need no singular values."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.operands import listed, wrap_dims
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.table_gradient import pending_on_gpu, sums_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.extremes import extreme
from sparse_dispatch._rules.reductions import reduction, root, squared_magnitude
from sparse_dispatch._rules.shared.elementwise import on_union
from sparse_dispatch._rules.shared.slices import Dims, Slices, reduced_dims
from sparse_dispatch.lowering.dtypes import accumulation_dtype, is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import surely


def _norms(slices: Slices, values: Tensor, ord: float) -> Tensor:
    if math.isinf(ord):
        return extreme(slices, values.abs(), "amax" if ord > 0 else "amin")
    if ord == 0:
        return slices.total(values.abs().masked_fill(values != 0, 1)) * slices.copies
    if ord > 0 and slices.is_one:  # what clipping asks for, in one pass
        norms: Tensor = torch.linalg.vector_norm(values, ord, (0, 1)).unsqueeze(0)
    elif ord == 2:
        norms = root(slices.total(squared_magnitude(values)), 2)
    else:
        norms = root(slices.total(root(values.abs(), 1 / ord)), ord)
        if ord < 0:
            norms = norms.masked_fill((slices.absent() > 0) | (slices.total((values == 0).long()) > 0), 0)
    return norms if surely(slices.copies == 1) else norms * slices.copies ** (1 / ord)


@reduction(torch.linalg.vector_norm, "linalg_vector_norm")
def vector_norm(
    x: SparseTensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    dtype = dtype or x.dtype
    if not is_inexact(x.dtype) or dtype.is_complex != x.is_complex():
        raise OperandError(
            f"norm: a {x.dtype} tensor has no norm in {dtype}; it must be floating-point or complex"
        )
    if pending_on_gpu(x) and ord > 0 and len(reduced_dims("norm", x, dim)) == 2 and not keepdim:
        sums = sums_of(x).x.to(accumulation_dtype(dtype))  # whose padding adds nothing
        return (torch.linalg.vector_norm(sums, ord) if len(sums) else sums.sum()).to(dtype)
    slices = Slices(x, reduced_dims("norm", x, dim), keepdim)
    norms = _norms(slices, slices.values.to(accumulation_dtype(dtype)), float(ord))
    return slices.tensor(norms.to(dtype.to_real()))


@reduction(torch.linalg.matrix_norm, "linalg_matrix_norm")
def matrix_norm(
    A: SparseTensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if len(dims := wrap_dims("matrix_norm", dim, A.dim())) != 2:
        raise OperandError(f"matrix_norm: needs two dimensions, not {tuple(dim)}")
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim, dtype=dtype)
    if ord not in (1, -1, math.inf, -math.inf):
        return NotImplemented
    summed, compared = dims[::-1] if math.isinf(ord) else dims
    sums = vector_norm(A, 1, summed, True, dtype=dtype)
    return (torch.amax if ord > 0 else torch.amin)(sums, (summed, compared), keepdim)


@reduction(torch.linalg.norm, "linalg_norm")
def linalg_norm(
    A: SparseTensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dims = range(A.dim()) if dim is None else listed([dim])
    if len(dims) > 2 and not (ord is None and dim is None):
        raise OperandError(f"norm: needs one or two dimensions, not {len(dims)}")
    if ord is not None and (len(dims) == 2 or isinstance(ord, str)):
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dims, keepdim, dtype=dtype)


@reduction(torch.norm, "norm")
def norm(
    input: SparseTensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if p == "nuc":
        return NotImplemented
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@implements("normalize")
def normalize(input: SparseTensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    a: Any = input.to(accumulation_dtype(input.dtype))  # float16 has no number as small as eps
    norms = vector_norm(a, p, dim, True)
    return on_union("normalize", lambda x, n: x / n.clamp_min(eps), (a, norms), [a]).to(input.dtype)
