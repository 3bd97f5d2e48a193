"""segment_reduce: out[i] = sum of weights[k] * x[col[k]] over the entries k of row i."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.epilogue import IDENTITY, Epilogue, parse
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.cpu import segment_reduce as cpu
from sparse_dispatch.lowering.kernels.cpu.config import are_lists
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.select import kernels_for, runs_cpp
from sparse_dispatch.lowering.primitives import scatter_add
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.density import is_dense_enough, ran_densely
from sparse_dispatch.lowering.primitives.library import can_skip_operators, define, needs_autograd
from sparse_dispatch.lowering.primitives.matrix import (
    Entries,
    broadcast_operand,
    checked_weights,
    product_cost,
    with_epilogue,
)
from sparse_dispatch.lowering.torch_internals import Function

# With so many rows for each entry, visiting every row costs more than sorting the entries on each call.
_HYPERSPARSE = 16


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


def _run(
    entries: Entries,
    weights: Tensor | None,
    x: Tensor,
    rows: int,
    epilogue: Epilogue,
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
        weights is not None and x.dim() == 2 and is_dense_enough(rows, x.shape[0], weights.numel())
    )
    if kernels.package == "cpu" and not may_run_densely and _read_in_place(entries, weights, x, *rest):
        return outputs
    row, col = entries.axes(rows, x.size(0), device)
    weights = checked_weights("segment_reduce", weights, row)
    if 0 in shape:
        return outputs
    if rows > _HYPERSPARSE * row.nnz and runs_cpp(x) and epilogue is IDENTITY and not row.compressed:
        scatter_add.add_terms(outputs[0].zero_(), [row.ids], col.ids.long(), weights, x, 1)
        return outputs
    if may_run_densely and weights is not None:
        sums = outputs[0] if epilogue is IDENTITY else x.new_empty(shape, dtype=acc)
        if ran_densely(row, col, weights, x.t(), None, acc, sums.t(), in_panels=False):
            if epilogue is IDENTITY:
                return outputs
            row = col = Axis(None, rows, rows, device)  # what is left is the epilogue
            weights, x = None, sums
    kernels.segment_reduce(row, col, weights, as_rows(x), *rest)
    return outputs


def usual_product(entries: Entries, weights: Tensor, x: Tensor, rows: int) -> Tensor | None:
    """A short way for plain tensors on the CPU, which nothing watches. None if it does not serve."""
    (row, col, layout), nnz = entries, weights.numel()
    if row is None or col is None or not (weights.is_contiguous() and x.is_contiguous()):
        return None
    if weights.dim() != 1 or x.dim() not in (1, 2) or is_dense_enough(rows, x.shape[0], nnz):
        return None
    if layout == "csr":
        fits = col.numel() == nnz and are_lists(row, col, rows)
        return cpu.product(row, col, None, weights, x) if fits else None
    if rows > _HYPERSPARSE * nnz:
        return None
    by_row, by_column = entries.axes(rows, x.shape[0], x.device)
    (offsets, order), ids = by_row.grouping, by_row.grouped_ids(by_column)
    return cpu.product(offsets, ids, order, weights, x) if by_row.nnz == nnz else None  # type: ignore[arg-type]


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
    is_usual = weights is not None and dtype == x.dtype and runs_cpp(x) and weights.is_cpu
    if is_usual and (result := usual_product(entries, weights, x, rows)) is not None:  # type: ignore[arg-type]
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

OPERATOR = define(f"segment_reduce({_PRODUCT}, ScalarType dtype) -> Tensor", _implementation, _fake)

# Only the Inductor pass emits this one, after differentiation.
FUSED_OPERATOR = define(
    f"fused_segment_reduce({_PRODUCT}, str epilogue, Tensor[] operands, str[] dtypes) -> Tensor[]",
    _fused_implementation,
    _fused_fake,
)


def _call(row: Any, col: Any, layout: str, weights: Tensor | None, x: Tensor, *rest: Any) -> Tensor:
    is_direct = can_skip_operators(x, x if weights is None else weights) and Entries(row, col).are_in_memory()
    result: Tensor = (_implementation if is_direct else OPERATOR)(row, col, layout, weights, x, *rest)
    return result


class SegmentReduce(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _call(*arguments)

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
    call = SegmentReduce.apply if needs_autograd(weights, x) else _call
    result: Tensor = call(*entries, weights, x, rows, dtype or x.dtype)
    return result


@cost_of(OPERATOR)
def _cost(result: Any, *arguments: Any) -> Cost:
    return product_cost(result, *arguments[:6])


@cost_of(FUSED_OPERATOR)
def _fused_cost(results: Any, *arguments: Any) -> Cost:
    return with_epilogue(product_cost(results, *arguments[:6]), results[-1], *arguments[6:8])
