"""sampled_dot: out[k] = dot(p[row[k]], q[col[k]])."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.select import kernels_for
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.library import define_on_pattern, needs_autograd, quickest
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.torch_internals import Function


def _implementation(
    row: Tensor | None, col: Tensor | None, layout: str, p: Tensor, q: Tensor, dtype: torch.dtype
) -> Tensor:
    if p.dim() not in (1, 2) or p.dim() != q.dim() or p.shape[1:] != q.shape[1:] or p.device != q.device:
        raise OperandError(
            f"sampled_dot: the rows of a {tuple(p.shape)} tensor on {p.device} do not match those of a "
            f"{tuple(q.shape)} tensor on {q.device}"
        )
    rows, columns = Entries(row, col, layout).axes(p.size(0), q.size(0), p.device)
    if not rows.nnz or 0 in p.shape:
        return p.new_zeros(rows.nnz, dtype=dtype)
    output = p.new_empty(rows.nnz, dtype=dtype)
    acc = accumulation_dtype(p.dtype, q.dtype)
    kernels_for(p.device, (p.dtype, q.dtype)).sampled_dot(rows, columns, as_rows(p), as_rows(q), acc, output)
    return output


def _fake(row: Any, col: Any, layout: str, p: Tensor, q: Tensor, dtype: torch.dtype) -> Tensor:
    return p.new_empty(Entries(row, col, layout).nnz(p.size(0), q.size(0)), dtype=dtype)


OPERATOR = define_on_pattern(
    "sampled_dot(Tensor? row, Tensor? col, str layout, Tensor p, Tensor q, ScalarType dtype) -> Tensor",
    _implementation,
    _fake,
)


class SampledDot(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return quickest(OPERATOR, *arguments[:2], *arguments[3:5])(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        row, col, ctx.layout, p, q, ctx.dtype = inputs
        ctx.save_for_forward(row, col, p, q)
        ctx.save_for_backward(row, col, p, q)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        row, col, p, q = ctx.saved_tensors
        entries = Entries(row, col, ctx.layout)
        return sampled_dot(entries, tangents[3], q, ctx.dtype) + sampled_dot(
            entries, p, tangents[4], ctx.dtype
        )

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        return one_at_a_time(SampledDot.apply, info, dims, arguments), 0


def sampled_dot(entries: Entries, p: Tensor, q: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Differentiable. Sums in float32 or wider, and rounds once, to `dtype` or else to that of `p`."""
    call = SampledDot.apply if needs_autograd(p, q) else SampledDot.forward
    result: Tensor = call(*entries, p, q, dtype or p.dtype)
    return result


@cost_of(OPERATOR)
def _cost(result: Any, row: Any, col: Any, layout: str, p: Any, q: Any, dtype: Any) -> Cost:
    """The side whose entries are in order is read once."""
    nnz, width = result.shape[0], math.prod(p.shape[1:])
    in_order = [p] if layout == "csr" else [q] if layout == "csc" else []
    scattered = [q] if layout == "csr" else [p] if layout == "csc" else [p, q]
    gathered = sum(nnz * width * x.itemsize for x in scattered)
    return Cost(
        2 * nnz * width,
        gathered + size_of(row, col, in_order),
        size_of(result),
        lookups=2 * nnz,
        gathered=gathered,
        footprint=size_of(scattered),
    )
