"""The backward of the primitives that are each other's derivative."""

from typing import Any

from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.primitives.block_linear import BlockLinear, block_linear, is_by_column
from sparse_dispatch.lowering.primitives.library import backward_of
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_blocks import SampledBlocks, sampled_blocks
from sparse_dispatch.lowering.primitives.sampled_dot import SampledDot, sampled_dot
from sparse_dispatch.lowering.primitives.segment_reduce import SegmentReduce, segment_reduce


@backward_of(SegmentReduce)
def _segment_reduce(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    row, col, weights, x = ctx.saved_tensors
    entries, grad_weights, grad_x = Entries(row, col, ctx.layout), None, None
    if grad is not None and ctx.needs_input_grad[3]:
        grad_weights = sampled_dot(entries, grad, x.conj(), weights.dtype)
    if grad is not None and ctx.needs_input_grad[4]:
        conjugate = None if weights is None else weights.conj()
        grad_x = segment_reduce(entries.transposed(), conjugate, grad, ctx.columns, ctx.x_dtype)
    return None, None, None, grad_weights, grad_x, None, None


@backward_of(SampledDot)
def _sampled_dot(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    row, col, p, q = ctx.saved_tensors
    entries, grad_p, grad_q = Entries(row, col, ctx.layout), None, None
    if ctx.needs_input_grad[3]:
        grad_p = segment_reduce(entries, grad, q.conj(), p.size(0), p.dtype)
    if ctx.needs_input_grad[4]:
        grad_q = segment_reduce(entries.transposed(), grad, p.conj(), q.size(0), q.dtype)
    return None, None, None, grad_p, grad_q, None


@backward_of(BlockLinear)
def _block_linear(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    row, col, blocks, x = ctx.saved_tensors
    entries, grad_blocks, grad_x, grad_bias = Entries(row, col, ctx.layout), None, None, None
    if grad is not None and ctx.needs_input_grad[3]:
        grad_blocks = sampled_blocks(entries, grad, x, blocks.size(1), blocks.size(2), blocks.dtype)
    if grad is not None and ctx.needs_input_grad[4]:
        grad_x = block_linear(entries.transposed(), blocks.mT, grad, None, *ctx.like_x)
    if grad is not None and ctx.needs_input_grad[5]:
        grad_bias = grad.sum(0, dtype=accumulation_dtype(grad.dtype)).to(ctx.bias_dtype)
    return None, None, None, grad_blocks, grad_x, grad_bias, None, None, None


@backward_of(SampledBlocks)
def _sampled_blocks(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    row, col, p, q = ctx.saved_tensors
    entries, grad_p, grad_q = Entries(row, col, ctx.layout), None, None
    if ctx.needs_input_grad[3]:
        grad_p = block_linear(entries, grad, q, None, p.size(1), is_by_column(p), p.dtype)
    if ctx.needs_input_grad[4]:
        grad_q = block_linear(entries.transposed(), grad.mT, p, None, q.size(1), is_by_column(q), q.dtype)
    return None, None, None, grad_p, grad_q, None, None, None
