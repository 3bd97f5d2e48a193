"""Every spelling of a matrix product in which one operand or both are sparse."""

import math
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, in_format
from sparse_dispatch._core.layout import CSR, Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import broadcast_shape, differ, same_device, same_shape
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.indexing import is_few_rows
from sparse_dispatch._rules.shared.broadcast import before_broadcast
from sparse_dispatch._rules.shared.contraction import contract
from sparse_dispatch._rules.shared.linear import as_layer, suits_layer
from sparse_dispatch.lowering.dtypes import accumulation_dtype, is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.primitives.sparse_product import Matrix, sparse_product
from sparse_dispatch.lowering.torch_internals import any_autocast_enabled, surely, without_torch_function

Ranks = tuple[int, int] | None

# Above this, a product of two sparse matrices first renumbers the rows and columns that are in use.
LONGEST_DENSE_SIDE = 1 << 24


def _autocast(x: Any) -> Any:
    """As autocast treats the operands of a dense product."""
    if not (any_autocast_enabled() and isinstance(x, Tensor) and x.is_floating_point()):
        return x
    device = x.device.type
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return x
    return x.to(torch.get_autocast_dtype(device))


def operands_of(name: str, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    left, right = _autocast(left), _autocast(right)
    with without_torch_function():
        if left.dtype != right.dtype:
            raise OperandError(
                f"{name}: the operands have different dtypes, {left.dtype} and {right.dtype}; convert one "
                "with to()"
            )
        same_device(name, left, right)
    return left, right


def check_shapes(name: str, left: Tensor, right: Tensor, ranks: Ranks) -> None:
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
    if ranks == (3, 3) and differ(a[0], b[0]):
        raise OperandError(f"{name}: the batches have different sizes, {a[0]} and {b[0]}")


def is_matrix(x: Tensor) -> TypeGuard[SparseTensor]:
    return (
        isinstance(x, SparseTensor)
        and x._sparse_dims == 2
        and x._stored.dim() == 1
        and before_broadcast(x) is x
    )


def _is_usual(a: Any, x: Any) -> bool:
    """A sparse matrix and a dense one that fits. For small products, the full checks take too long."""
    if type(a) is not SparseTensor or type(x) is not Tensor or any_autocast_enabled():
        return False
    shape, values = a._contents.pattern.shape, a._contents.values
    return (
        values.dim() == 1
        and a._contents.pattern.block is None
        and x.dim() in (1, 2)
        and (shape[1:], values.dtype, values.device) == (x.shape[:1], x.dtype, x.device)
    )


def _is_layer(x: Any, a: Any, transposed: bool, bias: Any) -> bool:
    """Whether one kernel can compute x @ a.T + bias, or x @ a + bias if `transposed`, as they are."""
    if isinstance(x, SparseTensor) or isinstance(bias, SparseTensor) or not is_matrix(a):
        return False
    (outputs, inputs), values = a._pattern.shape[:: -1 if transposed else 1], a._stored
    kind = (values.dtype, values.device)
    return (
        x.dim() > 0
        and surely(x.size(-1) == inputs)
        and (x.dtype, x.device) == kind
        and (bias is None or (same_shape(bias.shape, (outputs,)) and (bias.dtype, bias.device) == kind))
        and suits_layer(a, x, -1, takes_vectors=a._pattern.compressed_dim == transposed)
    )


def matrix_of(a: SparseTensor, *operands: SparseTensor) -> Matrix:
    """`operands` are the others of its call."""
    values = values_of(a)
    return Matrix(*_entries(a, values, *map(values_of, operands)), values)  # type: ignore[arg-type]


def _entries(a: SparseTensor, *operands: Tensor) -> Entries:
    return a._pattern.entries if a._pattern.block else a._pattern.stored_entries(*operands)


def _along(a: SparseTensor, x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """a @ x if `dim` is -2, and x @ a if it is -1."""
    if suits_layer(a, x, dim):
        return as_layer(a, dim == -1, x, dim, None, dtype)
    values, rows = values_of(a), a._pattern.shape[dim]
    entries = _entries(a, values, x)
    entries = entries.transposed() if dim == -1 else entries
    if x.dim() == 1 or (x.dim() == 2 and dim == -2):
        return segment_reduce(entries, values, x, rows, dtype)
    x = x.movedim(dim, 0)
    flat = segment_reduce(entries, values, x.reshape(x.size(0), math.prod(x.shape[1:])), rows, dtype)
    return flat.reshape(rows, *x.shape[1:]).movedim(0, dim).contiguous()


def _of_any(name: str, left: Tensor, right: Tensor) -> Tensor:
    rows, columns = ["row"] if left.dim() > 1 else [], ["column"] if right.dim() > 1 else []
    batch = [range(2 - rank, 0) for rank in (left.dim(), right.dim(), max(left.dim(), right.dim()))]
    return contract(
        name,
        left,
        [*batch[0], *rows, "inner"],
        right,
        [*batch[1], "inner", *columns],
        [*batch[2], *rows, *columns],
    )


def _on_met_rows(query: SparseTensor, corpus: SparseTensor, dim: int) -> tuple[Any, Any]:
    """For the same product: a row of the corpus for each entry of the query, or a column if `dim` is 1."""
    listing = Listing.of(coalesced(query))
    inner, count = len(listing.shape) - 1 if dim == 0 else 0, listing.values.size(0)
    renumbered = listing.splice(inner, inner + 1, [count], [torch.arange(count, device=query.device)])
    return renumbered._replace(ordered=listing.ordered and dim == 0).sparse(Format()), corpus.index_select(
        dim, listing.ids[inner]
    )


def _of_sparse(name: str, a: SparseTensor, b: SparseTensor) -> Tensor:
    """In the format of `a`, if the result has matrices."""
    product: Tensor
    (layout, sides), other_sides, rank = a._pattern.format, b._pattern.format.blocksize, min(a.dim(), b.dim())
    if a._stored.dim() == b._stored.dim() == 1 and max(a.dim(), b.dim()) == 2:
        if is_few_rows(b, 0, a._pattern.nnz):
            a, b = _on_met_rows(a, b, 0)
        elif is_few_rows(a, 1, b._pattern.nnz):
            b, a = _on_met_rows(b, a, 1)
    if (
        is_matrix(a)
        and is_matrix(b)
        and not any(surely(n > LONGEST_DENSE_SIDE) for n in (*a.shape, *b.shape))
    ):
        left, right = matrix_of(a, b), matrix_of(b, a)
        offsets, ids, _, sums = sparse_product(left, right, a.size(0), a.size(1), b.size(1))
        product = from_values(Pattern.compressed(CSR, (a.size(0), b.size(1)), offsets, ids), sums)
    else:
        product = _of_any(name, a, b)
    if not isinstance(product, SparseTensor) or rank < 2 or a.dense_dim():
        return product
    sides = sides and (sides[0], (other_sides or sides)[1])
    return in_format(product, Format(layout, sides).fitting(product.shape))


def _product(name: str, left: Any, right: Any, ranks: Ranks, wide: bool = False) -> Tensor:
    """left @ right, left in the accumulation dtype if `wide`."""
    if not wide and _is_usual(left, right) and ranks in (None, (2, right.dim())):
        pattern, values = left._contents.pattern, values_of(left)
        return segment_reduce(pattern.stored_entries(values, right), values, right, pattern.shape[0])
    check_shapes(name, left, right, ranks)
    left, right = operands_of(name, left, right)
    dtype = accumulation_dtype(left.dtype) if wide else left.dtype
    if isinstance(left, SparseTensor) and isinstance(right, SparseTensor):
        return _of_sparse(name, left, right).to(dtype)
    if is_matrix(left):
        return _along(left, right, -2, dtype)
    if is_matrix(right):
        return _along(right, left, -1, dtype)
    if isinstance(left, SparseTensor) or isinstance(right, SparseTensor):
        return _of_any(name, left, right).to(dtype)
    return torch.matmul(left, right)


def plus_term(name: str, term: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    if not same_shape(broadcast_shape(name, term.shape, product.shape), product.shape):
        raise OperandError(
            f"{name}: a tensor of shape {tuple(term.shape)} cannot be added to a product of shape "
            f"{tuple(product.shape)}"
        )
    if not is_inexact(product.dtype):  # as dense products do
        alpha, beta = int(alpha), int(beta)
    if alpha != 1:
        product = product * alpha
    if beta == 0:  # then NaN in the term does not count, and its gradient is zero
        term = term.masked_fill(term.new_ones((), dtype=torch.bool), 0)
    return torch.add(product, term, alpha=beta)


def _product_plus(
    name: str, term: Tensor, left: Tensor, right: Tensor, ranks: Ranks, beta: Any, alpha: Any
) -> Tensor:
    """beta * term + alpha * left @ right, rounded once."""
    term, dtype = _autocast(term), _autocast(left).dtype
    if term.dtype != dtype:
        raise OperandError(f"{name}: a {term.dtype} tensor cannot be added to a {dtype} product")
    same_device(name, term, left)
    return plus_term(name, term, _product(name, left, right, ranks, wide=True), beta, alpha).to(dtype)


@implements("matmul", "__matmul__", "linalg_matmul")
def matmul(input: Tensor, other: Tensor) -> Tensor:
    return _product("matmul", input, other, None)


implements("__rmatmul__")(lambda input, other: matmul(other, input))
implements("mv")(lambda input, vec: _product("mv", input, vec, (2, 1)))
implements("bmm")(lambda input, mat2: _product("bmm", input, mat2, (3, 3)))
implements("dot")(lambda input, tensor: _product("dot", input, tensor, (1, 1)))
implements("vdot")(lambda input, other: _product("vdot", input.conj(), other, (1, 1)))


@implements("mm", "spmm", "dsmm", "_sparse_sparse_matmul")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _product("mm", input, mat2, (2, 2))


@implements("addmm", "_sparse_addmm")
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    input, mat1, mat2 = map(_autocast, (input, mat1, mat2))
    if beta == 1 and alpha == 1 and _is_layer(mat1, mat2, True, input) and mat1.dim() == 2:
        return as_layer(cast(SparseTensor, mat2), True, mat1, -1, input, mat1.dtype)
    return _product_plus("addmm", input, mat1, mat2, (2, 2), beta, alpha)


@implements("addmv")
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _product_plus("addmv", input, mat, vec, (2, 1), beta, alpha)


@implements("baddbmm")
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _product_plus("baddbmm", input, batch1, batch2, (3, 3), beta, alpha)


@implements("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    input, weight, bias = _autocast(input), _autocast(weight), _autocast(bias)
    if _is_layer(input, weight, False, bias):
        return as_layer(cast(SparseTensor, weight), False, input, -1, bias, input.dtype)
    if bias is None:
        return _product("linear", input, weight.t(), None)
    return _product_plus("linear", bias, input, weight.t(), None, 1, 1)
