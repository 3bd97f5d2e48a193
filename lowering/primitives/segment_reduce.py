"""segment_reduce: out[i] = sum of weights[k] * x[col[k]] over the entries k of row i."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of
from sparse_dispatch.lowering.dtypes import INDICES, accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.epilogue import IDENTITY, parse
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.cpu import segment_reduce as cpu
from sparse_dispatch.lowering.kernels.cpu.config import PreparedProduct, are_lists
from sparse_dispatch.lowering.kernels.cpu.scatter_product import prepared_scatter, suits_scattering
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.ownership import is_owned
from sparse_dispatch.lowering.kernels.select import kernels_for, runs_cpp
from sparse_dispatch.lowering.kernels.streams import is_capturing
from sparse_dispatch.lowering.primitives import scatter_add
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.density import is_dense_enough, ran_densely
from sparse_dispatch.lowering.primitives.library import define_on_pattern, needs_autograd, quickest
from sparse_dispatch.lowering.primitives.matrix import (
    Entries,
    broadcast_operand,
    checked_weights,
    product_cost,
    with_epilogue,
)
from sparse_dispatch.lowering.torch_internals import Function

_CPU = torch.device("cpu")


def _is_hypersparse(rows: int, nnz: int) -> bool:
    """Then visiting every row costs more than sorting the entries on each call."""
    return rows > 16 * nnz


def _read_in_place(entries: Entries, weights: Tensor | None, x: Tensor, *rest: Any) -> bool:
    offsets, ids, layout = entries
    if layout != "csr" or offsets is None or ids is None or not x.numel():
        return False
    fits = weights is None or (weights.shape == ids.shape and weights.is_cpu and weights.is_contiguous())
    return (
        fits
        and are_lists(offsets, ids, len(rest[-1][0]))
        and cpu.launch((offsets, ids, None, weights), len(ids), as_rows(x), *rest)
    )


def _is_borrowed_csr(entries: Entries, weights: Tensor | None, x: Tensor, rows: int) -> bool:
    """And of a form that a GPU's kernel can check as it reads."""
    offsets, ids, layout = entries
    if layout != "csr" or offsets is None or ids is None or is_owned(offsets) or not (rows and x.numel()):
        return False
    lists = (offsets, ids) if weights is None else (offsets, ids, weights)
    return (
        (offsets.shape, lists[-1].shape) == ((rows + 1,), (ids.numel(),))
        and all(t.dim() == 1 and t.is_contiguous() and t.device == x.device for t in lists)
        and offsets.dtype in INDICES
        and ids.dtype in INDICES
    )


def _run(
    entries: Entries,
    weights: Tensor | None,
    x: Tensor,
    rows: int,
    epilogue: Program,
    operands: Sequence[Tensor],
    dtypes: Sequence[torch.dtype],
) -> list[Tensor]:
    if x.dim() not in (1, 2):
        raise OperandError(f"segment_reduce: x must be a vector or a matrix, not {x.dim()}-D")
    device, shape = x.device, (rows, *x.shape[1:])
    kinds = x.dtype, (x if weights is None else weights).dtype
    acc, kernels = accumulation_dtype(*kinds), kernels_for(device, kinds)
    outputs = [x.new_empty(shape, dtype=dtype) for dtype in dtypes]
    operands = operands and [broadcast_operand(operand, shape, device) for operand in operands]
    matrices = outputs if len(shape) == 2 else [output.unsqueeze(1) for output in outputs]
    rest = acc, epilogue, operands, matrices
    may_run_densely = (
        runs_cpp(x)
        and weights is not None
        and x.dim() == 2
        and is_dense_enough(rows, x.shape[0], weights.numel())
    )
    if kernels.package == "cpu" and not may_run_densely and _read_in_place(entries, weights, x, *rest):
        return outputs
    if kernels.package == "triton" and _is_borrowed_csr(entries, weights, x, rows):
        kernels.segment_reduce_in_place(*entries[:2], weights, as_rows(x), *rest)
        return outputs
    row, col = entries.axes(rows, x.size(0), device)
    weights = checked_weights("segment_reduce", weights, row)
    if 0 in shape:
        return outputs
    if runs_cpp(x) and _is_hypersparse(rows, row.nnz) and epilogue is IDENTITY and not row.compressed:
        scatter_add.add_terms(outputs[0].zero_(), [row.ids], col.ids.long(), weights, x, 1)
        return outputs
    if may_run_densely and weights is not None:
        sums = outputs[0] if epilogue is IDENTITY else x.new_empty(shape, dtype=acc)
        if ran_densely(row, col, weights, x.t(), acc, sums.t()):
            if epilogue is IDENTITY:
                return outputs
            row = col = Axis(None, rows, rows, device)  # what is left is the epilogue
            weights, x = None, sums
    kernels.segment_reduce(row, col, weights, as_rows(x), *rest)
    return outputs


def _by_rows(entries: Entries, rows: int, columns: int, nnz: int) -> tuple[Any, Any, Any] | None:
    """The offsets, ids and order that the CPU's kernel reads."""
    row, col, layout = entries
    assert row is not None and col is not None
    if layout == "csr":
        return (row, col, None) if col.numel() == nnz and are_lists(row, col, rows) else None
    by_row, by_column = entries.axes(rows, columns, _CPU)
    (offsets, order), ids = by_row.grouping, by_row.grouped_ids(by_column)
    return (offsets, ids, order) if by_row.nnz == nnz else None


def _prepared_on_gpu(entries: Entries, weights: Tensor, x: Tensor, rows: int) -> PreparedProduct | None:
    kernels = kernels_for(x.device, (x.dtype, weights.dtype))
    if (
        kernels.package != "triton"
        or not (rows and x.numel() and weights.is_contiguous())
        or is_capturing(x.device)
    ):
        return None
    if _is_borrowed_csr(entries, weights, x, rows):
        return kernels.prepared_rows(entries[:2], weights, x)  # type: ignore[no-any-return]
    axes = entries.axes(rows, x.size(0), x.device)
    checked_weights("segment_reduce", weights, axes[0])
    return kernels.prepared_rows(axes, weights, x)  # type: ignore[no-any-return]


def prepared_product(entries: Entries, weights: Tensor, x: Tensor, rows: int) -> PreparedProduct | None:
    """For plain tensors, if the call is a usual one."""
    if entries.row is None or entries.col is None or weights.dim() != 1 or x.dim() not in (1, 2):
        return None
    if not runs_cpp(x):
        return _prepared_on_gpu(entries, weights, x, rows)
    columns, nnz = x.shape[0], weights.numel()
    if not (weights.is_contiguous() and x.is_contiguous()) or is_dense_enough(rows, columns, nnz):
        return None
    if entries.layout != "csr":
        if suits_scattering(rows, nnz, x, entries.layout):
            return prepared_scatter(entries.row, entries.col, entries.layout, weights, x, rows)
        if _is_hypersparse(rows, nnz):
            return None
    matrix = _by_rows(entries, rows, columns, nnz)
    return matrix and cpu.prepared_product(*matrix, weights, x)


def _implementation(
    row: Tensor | None,
    col: Tensor | None,
    layout: str,
    weights: Tensor | None,
    x: Tensor,
    rows: int,
    dtype: torch.dtype,
) -> Tensor:
    entries = Entries(row, col, layout)
    if weights is not None and dtype == x.dtype and runs_cpp(x) and weights.is_cpu:
        call = prepared_product(entries, weights, x, rows)
        if call and (result := call(weights, x)) is not None:
            return result
    return _run(entries, weights, x, rows, IDENTITY, (), (dtype,))[0]


def _fake(row: Any, col: Any, layout: str, weights: Any, x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty((rows, *x.shape[1:]), dtype=dtype)


def _fused_implementation(row: Tensor | None, col: Tensor | None, layout: str, *rest: Any) -> list[Tensor]:
    weights, x, rows, epilogue, operands, dtypes = rest
    dtypes = [getattr(torch, name) for name in dtypes]
    return _run(Entries(row, col, layout), weights, x, rows, parse(epilogue), operands, dtypes)


def _fused_fake(*arguments: Any) -> list[Tensor]:
    *product, _epilogue, _operands, dtypes = arguments
    return [_fake(*product, getattr(torch, name)) for name in dtypes]  # type: ignore[call-arg]


_PRODUCT = "Tensor? row, Tensor? col, str layout, Tensor? weights, Tensor x, SymInt rows"

OPERATOR = define_on_pattern(
    f"segment_reduce({_PRODUCT}, ScalarType dtype) -> Tensor", _implementation, _fake
)

# Only the Inductor pass emits this one, after differentiation.
FUSED_OPERATOR = define_on_pattern(
    f"fused_segment_reduce({_PRODUCT}, str epilogue, Tensor[] operands, str[] dtypes) -> Tensor[]",
    _fused_implementation,
    _fused_fake,
)


class SegmentReduce(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return quickest(OPERATOR, *arguments[:2], *arguments[3:5])(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        row, col, ctx.layout, weights, x, ctx.rows, ctx.dtype = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(row, col, weights, x)
        ctx.columns, ctx.x_dtype = x.size(0), x.dtype
        ctx.save_for_backward(row, col, weights, x if ctx.needs_input_grad[3] else None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        row, col, weights, x = ctx.saved_tensors
        entries, by_weights, by_x = Entries(row, col, ctx.layout), tangents[3], tangents[4]
        terms = [(weights, by_x)] * (by_x is not None) + [(by_weights, x)] * (by_weights is not None)
        return functools.reduce(
            torch.add, (segment_reduce(entries, *pair, ctx.rows, ctx.dtype) for pair in terms)
        )

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        if any(dim is not None for dim in dims[:4]):
            return one_at_a_time(SegmentReduce.apply, info, dims, arguments), 0
        *matrix, x, rows, dtype = arguments
        x = x.movedim(dims[4], 1)  # the batch becomes more columns
        return SegmentReduce.apply(*matrix, x.flatten(1), rows, dtype).view(rows, *x.shape[1:]), 1


def segment_reduce(
    entries: Entries, weights: Tensor | None, x: Tensor, rows: int, dtype: torch.dtype | None = None
) -> Tensor:
    """Differentiable. Sums in float32 or wider, and rounds once, to `dtype` or else to that of `x`."""
    call = SegmentReduce.apply if needs_autograd(weights, x) else SegmentReduce.forward
    result: Tensor = call(*entries, weights, x, rows, dtype or x.dtype)
    return result


@cost_of(OPERATOR)
def _cost(result: Any, *arguments: Any) -> Cost:
    return product_cost(result, *arguments[:6])


@cost_of(FUSED_OPERATOR)
def _fused_cost(results: Any, *arguments: Any) -> Cost:
    return with_epilogue(product_cost(results, *arguments[:6]), results[-1], *arguments[6:8])
