"""The product of two sparse matrices, and sampled_sparse_dot, which is its derivative and its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, counted, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.cpu.sparse_product import query
from sparse_dispatch.lowering.kernels.reference.sparse_product import Factor
from sparse_dispatch.lowering.kernels.select import kernels_for, runs_cpp
from sparse_dispatch.lowering.limits import fits, require_room
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.library import define, needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries, checked_weights
from sparse_dispatch.lowering.torch_internals import Function, is_readable, new_data_dependent_size


class Matrix(NamedTuple):
    row: Tensor
    col: Tensor
    layout: str
    values: Tensor

    @property
    def entries(self) -> Entries:
        return Entries(*self[:3])

    def with_values(self, values: Tensor) -> "Matrix":
        return self._replace(values=values)

    def transposed(self) -> "Matrix":
        return Matrix(self.col, self.row, self.entries.transposed().layout, self.values)


def schema_of(name: str) -> str:
    return f"Tensor {name}_row, Tensor {name}_col, str {name}_layout, Tensor {name}"


def factors_of(a: Matrix, a_shape: tuple[int, int], b: Matrix, b_shape: tuple[int, int]) -> list[Factor]:
    acc, factors = accumulation_dtype(a.values.dtype, b.values.dtype), []
    for matrix, shape in ((a, a_shape), (b, b_shape)):
        row, col = matrix.entries.axes(*shape, a.values.device)
        checked_weights("sparse_product", matrix.values, row)
        factors.append(Factor(row, col, matrix.values.to(acc)))
    return factors


def _require_room(a: Factor, b: Factor) -> None:
    """Counting the entries takes as long as the product. But a row has as many as any row that it adds."""
    device, entry = a.row.device, 8 + a.values.itemsize
    if fits(min(a.row.size * b.col.size, a.row.nnz * b.row.nnz) * entry, device):
        return
    if fits(a.row.nnz * b.row.longest_group * entry, device):
        return
    if fits(int(b.row.grouping.offsets.diff()[a.col.ids].sum()) * entry, device):
        return
    distinct = (b.row.ids.long() * b.col.size + b.col.ids).unique() // b.col.size
    lengths = distinct.bincount(minlength=b.row.size)[a.col.ids]
    least = int(lengths.new_zeros(a.row.size).scatter_reduce_(0, a.row.ids.long(), lengths, "amax").sum())
    require_room("matmul", f"the product's {least:,} or more entries", least * entry, device)


def _product(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, inner, columns = arguments[8:]
    if arguments[2] == arguments[6] == "csr" and runs_cpp(arguments[3]):
        left, right = ((*arguments[at : at + 2], arguments[at + 3]) for at in (0, 4))
        if found := query(left, right, rows, inner, columns):
            return found
    a, b = factors_of(Matrix(*arguments[:4]), (rows, inner), Matrix(*arguments[4:8]), (inner, columns))
    _require_room(a, b)
    result: tuple[Tensor, Tensor, Tensor] = kernels_for(a.row.device, (a.values.dtype,) * 2).sparse_product(
        a, b
    )
    return result


def _new_values(a: Tensor, b: Tensor, length: Any) -> Tensor:
    return a.new_empty(length, dtype=accumulation_dtype(a.dtype, b.dtype))


def _product_fake(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    a, b = arguments[3], arguments[7]
    total = new_data_dependent_size(a, b)
    offsets = a.new_empty(arguments[8] + 1, dtype=torch.int64)
    return offsets, offsets.new_empty(total), _new_values(a, b, total)


_SIZES = "SymInt rows, SymInt inner, SymInt columns"

_PRODUCT = define(
    f"sparse_product({schema_of('a')}, {schema_of('b')}, {_SIZES}) -> (Tensor, Tensor, Tensor)",
    _product,
    _product_fake,
    needs_host=True,
)


def _dots(row: Tensor, col: Tensor, layout: str, *rest: Any) -> Tensor:
    rows, inner, columns = rest[8:]
    p, q = factors_of(Matrix(*rest[:4]), (rows, inner), Matrix(*rest[4:8]), (columns, inner))
    axes = Entries(row, col, layout).axes(rows, columns, p.row.device)
    dots: Tensor = kernels_for(p.row.device, (p.values.dtype,) * 2).sampled_sparse_dot(*axes, p, q)
    return dots


_DOTS = define(
    f"sampled_sparse_dot(Tensor row, Tensor col, str layout, {schema_of('p')}, {schema_of('q')}, {_SIZES})"
    " -> Tensor",
    _dots,
    lambda row, col, layout, *rest: _new_values(rest[3], rest[7], (col if layout == "csr" else row).size(0)),
    needs_host=True,
)


def _gradients(a: Matrix, b: Matrix, grad: Matrix, sizes: Any, needed: tuple[bool, bool]) -> list[Any]:
    """Of a @ b. Each visits the terms that the product did."""
    rows, inner, columns = sizes
    a_bar, b_bar = a.with_values(a.values.conj()), b.with_values(b.values.conj())
    problems = [
        (a.entries, grad, b_bar, (rows, columns, inner)),
        (b.entries.transposed(), grad.transposed(), a_bar.transposed(), (columns, rows, inner)),
    ]
    return [
        sampled_sparse_dot(*problem) if need else None for problem, need in zip(problems, needed, strict=True)
    ]


class _Product(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _PRODUCT(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.layouts, ctx.sizes = (inputs[2], inputs[6]), inputs[8:]
        ctx.save_for_backward(*inputs[:2], *inputs[3:6], inputs[7], *output[:2])
        ctx.mark_non_differentiable(*output[:2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, _offsets: None, _ids: None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        a_row, a_col, a, b_row, b_col, b, offsets, ids = ctx.saved_tensors
        grads: list[Any] = [None] * 11
        if grad is not None:
            factors = Matrix(a_row, a_col, ctx.layouts[0], a), Matrix(b_row, b_col, ctx.layouts[1], b)
            needed = ctx.needs_input_grad[3], ctx.needs_input_grad[7]
            grads[3], grads[7] = _gradients(*factors, Matrix(offsets, ids, "csr", grad), ctx.sizes, needed)
        return tuple(grads)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        offsets, ids, values = one_at_a_time(_Product.apply, info, dims, arguments)
        return (offsets[0], ids[0], values), (None, None, 0)


class _Dots(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _DOTS(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.layouts, ctx.sizes = (inputs[2], inputs[5], inputs[9]), inputs[11:]
        ctx.save_for_backward(*(x for x in inputs[:11] if isinstance(x, Tensor)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row, col, p_row, p_col, p, q_row, q_col, q = ctx.saved_tensors
        factors = (
            Matrix(p_row, p_col, ctx.layouts[1], p),
            Matrix(q_row, q_col, ctx.layouts[2], q).transposed(),
        )
        needed = ctx.needs_input_grad[6], ctx.needs_input_grad[10]
        grads: list[Any] = [None] * 14
        grads[6], grads[10] = _gradients(*factors, Matrix(row, col, ctx.layouts[0], grad), ctx.sizes, needed)
        return tuple(grads)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        return one_at_a_time(_Dots.apply, info, dims, arguments), 0


def sampled_sparse_dot(entries: Entries, p: Matrix, q: Matrix, sizes: tuple[int, int, int]) -> Tensor:
    """out[k] = dot(p[row[k]], q[col[k]]), for `p` of rows x inner and `q` of columns x inner."""
    dots: Tensor = (_Dots.apply if needs_autograd(p.values, q.values) else _DOTS)(*entries, *p, *q, *sizes)
    return dots


def sparse_product(a: Matrix, b: Matrix, rows: int, inner: int, columns: int) -> Matrix:
    """Differentiable. A coalesced CSR matrix in the accumulation dtype, with every entry that has a term."""
    call = _Product.apply if needs_autograd(a.values, b.values) else _PRODUCT
    offsets, ids, values = call(*a, *b, rows, inner, columns)
    return Matrix(offsets, ids, "csr", values)


def _lengths(ids: Tensor, compressed: bool, size: int) -> Tensor:
    return ids.diff().long() if compressed else ids.bincount(minlength=size)


def _count_terms(
    a_col: Tensor, a_layout: str, a: Tensor, b_row: Tensor, b_layout: str, b: Tensor, inner: Any
) -> Any:
    """The pairs of entries that meet. Without the indices, it takes the entries to be spread evenly."""
    if not is_readable(a_col):
        return a.size(0) * b.size(0) // torch.sym_max(inner, 1)
    return int((_lengths(a_col, a_layout == "csc", inner) * _lengths(b_row, b_layout == "csr", inner)).sum())


def cost_of_terms(result: Any, a: Any, b: Any, inner: Any, pattern: Any = ()) -> Cost:
    """`a` is read once, and an entry of `b` for each term."""
    terms = counted("terms", _count_terms, *a[1:], b[0], *b[2:], inner)
    gathered = terms * (b[1].itemsize + b[3].itemsize)
    read = gathered + size_of(a, pattern)
    return Cost(2 * terms, read, size_of(result), lookups=terms, gathered=gathered, footprint=size_of(b))


@cost_of(_PRODUCT)
def _product_cost(results: Any, *arguments: Any) -> Cost:
    return cost_of_terms(results, arguments[:4], arguments[4:8], arguments[9])


@cost_of(_DOTS)
def _dots_cost(result: Any, row: Any, col: Any, layout: str, *rest: Any) -> Cost:
    """Each entry visits a row of q."""
    return cost_of_terms(result, (row, col, layout, result), rest[4:8], rest[10], rest[:2])
