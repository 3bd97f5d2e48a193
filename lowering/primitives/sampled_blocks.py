"""sampled_blocks: out[k] is the block of p.T @ q at entry k, whose row and column count in blocks."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.select import kernels_for
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.block_linear import block_axes
from sparse_dispatch.lowering.primitives.library import define_on_pattern, needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.torch_internals import Function


def _implementation(
    row: Tensor, col: Tensor, layout: str, p: Tensor, q: Tensor, height: int, breadth: int, dtype: torch.dtype
) -> Tensor:
    if p.dim() != 2 or q.dim() != 2 or p.size(0) != q.size(0) or p.device != q.device:
        raise OperandError(
            f"sampled_blocks: the columns of a {tuple(p.shape)} tensor on {p.device} do not match those of a "
            f"{tuple(q.shape)} tensor on {q.device}"
        )
    entries, shape = Entries(row, col, layout), (p.size(1), q.size(1))
    rows, columns = block_axes("sampled_blocks", entries, shape, (height, breadth), p.device)
    output = p.new_empty((rows.nnz, height, breadth), dtype=dtype)
    if not (rows.nnz and p.size(0)):
        return output.zero_()
    acc = accumulation_dtype(p.dtype, q.dtype)
    kernels_for(p.device, (p.dtype, q.dtype)).sampled_blocks(rows, columns, p, q, acc, output)
    return output


def _fake(
    row: Tensor, col: Tensor, layout: str, p: Tensor, q: Tensor, height: int, breadth: int, dtype: torch.dtype
) -> Tensor:
    count = Entries(row, col, layout).nnz(p.size(1) // height, q.size(1) // breadth)
    return p.new_empty((count, height, breadth), dtype=dtype)


OPERATOR = define_on_pattern(
    "sampled_blocks(Tensor row, Tensor col, str layout, Tensor p, Tensor q, SymInt height, SymInt breadth, "
    "ScalarType dtype) -> Tensor",
    _implementation,
    _fake,
)


class SampledBlocks(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return OPERATOR(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        row, col, ctx.layout, p, q, *ctx.result = inputs
        ctx.save_for_forward(row, col, p, q)
        ctx.save_for_backward(row, col, p, q)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        row, col, p, q = ctx.saved_tensors
        entries = Entries(row, col, ctx.layout)
        by_p = sampled_blocks(entries, tangents[3], q, *ctx.result)
        return by_p + sampled_blocks(entries, p, tangents[4], *ctx.result)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        return one_at_a_time(SampledBlocks.apply, info, dims, arguments), 0


def sampled_blocks(
    entries: Entries, p: Tensor, q: Tensor, height: int, breadth: int, dtype: torch.dtype | None = None
) -> Tensor:
    """Differentiable, for real dtypes. Sums in float32 or wider, and rounds once, to `dtype` or as `p`."""
    call = SampledBlocks.apply if needs_autograd(p, q) else OPERATOR
    result: Tensor = call(*entries, p, q, height, breadth, dtype or p.dtype)
    return result


@cost_of(OPERATOR)
def _cost(result: Any, row: Any, col: Any, layout: str, p: Any, q: Any, *_: Any) -> Cost:
    lookups = result.shape[0] if tuple(result.shape[1:]) == (1, 1) else 0
    flops = 2 * math.prod(result.shape) * p.shape[0]
    return Cost(flops, size_of(row, col, p, q), size_of(result), lookups=lookups)
