"""Every spelling of sparse @ dense and dense @ sparse."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._autograd import values_of
from sparse_dispatch._checks import broadcast_shape, differ, same_device, same_shape
from sparse_dispatch._entries import to_dense
from sparse_dispatch._fallback import on_stock_sparse
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import any_autocast_enabled, without_torch_function


def _autocast(x: Any) -> Any:
    """As autocast treats the operands of a dense product."""
    if not (any_autocast_enabled() and isinstance(x, Tensor) and x.is_floating_point()):
        return x
    device = x.device.type
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return x
    return x.to(torch.get_autocast_dtype(device))


def _check_factors(name: str, left: Tensor, right: Tensor, ranks: tuple[int, int] | None) -> None:
    with without_torch_function():
        a, b = left.shape, right.shape
        if not (a and b) or ranks not in (None, (len(a), len(b))):
            wanted = f"{ranks[0]}-D and {ranks[1]}-D" if ranks else "at least 1-D"
            raise OperandError(f"{name}: the operands must be {wanted}, not {len(a)}-D and {len(b)}-D")
        inner = b[-2] if len(b) > 1 else b[0]
        if differ(a[-1], inner):
            raise OperandError(
                f"{name}: shapes {tuple(a)} and {tuple(b)} cannot be multiplied; the inner sizes are "
                f"{a[-1]} and {inner}"
            )
        if left.dtype != right.dtype:
            raise OperandError(
                f"{name}: the operands have different dtypes, {left.dtype} and {right.dtype}; convert one "
                "with to()"
            )
        same_device(name, left, right)


def _along(entries: Entries, values: Tensor, rows: int, x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """The matrix applied to dimension `dim` of `x`."""
    if x.dim() == 1 or (x.dim() == 2 and dim == -2):
        return segment_reduce(entries, values, x, rows, dtype)
    x = x.movedim(dim, 0)
    flat = segment_reduce(entries, values, x.reshape(x.size(0), math.prod(x.shape[1:])), rows, dtype)
    return flat.reshape(rows, *x.shape[1:]).movedim(0, dim).contiguous()


def _product(
    name: str, left: Tensor, right: Tensor, ranks: tuple[int, int] | None, wide: bool = False
) -> Any:
    """left @ right, left in the accumulation dtype if `wide`."""
    left, right = _autocast(left), _autocast(right)
    _check_factors(name, left, right, ranks)
    if isinstance(left, SparseTensor) and isinstance(right, SparseTensor):
        return on_stock_sparse(name, torch.sparse.mm, (left.to_sparse(), right.to_sparse()), {})
    a, x = (left, right) if isinstance(left, SparseTensor) else (right, left)
    if not isinstance(a, SparseTensor):
        return torch.matmul(left, right)
    pattern, dtype = a._pattern, accumulation_dtype(x.dtype) if wide else x.dtype
    if len(pattern.shape) != 2 or a._stored.dim() != 1:
        return NotImplemented
    if a is left:
        return _along(pattern.entries, values_of(a), pattern.shape[0], x, -2, dtype)
    return _along(pattern.entries.transposed(), values_of(a), pattern.shape[1], x, -1, dtype)


def _product_plus(
    name: str, term: Tensor, left: Tensor, right: Tensor, ranks: tuple[int, int] | None, beta: Any, alpha: Any
) -> Any:
    """beta * term + alpha * left @ right, rounded once."""
    term, dtype = _autocast(term), _autocast(left).dtype
    if term.dtype != dtype:
        raise OperandError(f"{name}: a {term.dtype} tensor cannot be added to a {dtype} product")
    same_device(name, term, left)
    product = _product(name, left, right, ranks, wide=True)
    if product is NotImplemented:
        return product
    if not same_shape(broadcast_shape(name, term.shape, product.shape), product.shape):
        raise OperandError(
            f"{name}: a tensor of shape {tuple(term.shape)} cannot be added to a product of shape "
            f"{tuple(product.shape)}"
        )
    if alpha != 1:
        product = product * alpha
    if isinstance(term, SparseTensor) and not isinstance(product, SparseTensor):
        term = to_dense(term)
    if beta == 0:  # then NaN in the term does not count, and its gradient is zero
        term = term.masked_fill(term.new_ones((), dtype=torch.bool), 0)
    return torch.add(product, term, alpha=beta).to(dtype)


@implements("matmul", "__matmul__", "linalg_matmul")
def matmul(input: Tensor, other: Tensor) -> Any:
    return _product("matmul", input, other, None)


@implements("__rmatmul__")
def reflected_matmul(input: Tensor, other: Tensor) -> Any:
    return matmul(other, input)


@implements("mm", "spmm", "dsmm")
def mm(input: Tensor, mat2: Tensor) -> Any:
    return _product("mm", input, mat2, (2, 2))


@implements("_sparse_mm")
def sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Any:
    return mm(sparse, dense) if reduce == "sum" else NotImplemented


@implements("mv")
def mv(input: Tensor, vec: Tensor) -> Any:
    return _product("mv", input, vec, (2, 1))


@implements("addmm", "_sparse_addmm")
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product_plus("addmm", input, mat1, mat2, (2, 2), beta, alpha)


@implements("addmv")
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _product_plus("addmv", input, mat, vec, (2, 1), beta, alpha)


@implements("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if bias is None:
        return _product("linear", input, weight.t(), None)
    return _product_plus("linear", bias, input, weight.t(), None, 1, 1)
