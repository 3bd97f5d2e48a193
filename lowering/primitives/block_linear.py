"""block_linear: x @ W.T + bias, where entry k of W is the dense block blocks[k].

The entries count rows and columns in blocks. An unstructured matrix has blocks of 1 x 1.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.epilogue import parse_activation
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.select import REFERENCE, kernels_for, runs_cpp
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.library import define_on_pattern, needs_autograd, quickest
from sparse_dispatch.lowering.primitives.matrix import Entries, with_epilogue
from sparse_dispatch.lowering.torch_internals import Function, surely


def block_axes(
    name: str, entries: Entries, shape: tuple[int, int], block: tuple[int, int], device: torch.device
) -> tuple[Axis, Axis]:
    if min(block) < 1 or shape[0] % block[0] or shape[1] % block[1]:
        raise OperandError(f"{name}: blocks of {block[0]} x {block[1]} do not tile a matrix of shape {shape}")
    return entries.axes(shape[0] // block[0], shape[1] // block[1], device)


def _empty_result(x: Tensor, outputs: int, by_column: bool, dtype: torch.dtype) -> Tensor:
    if by_column:
        return x.new_empty_strided((x.size(0), outputs), (1, torch.sym_max(x.size(0), 1)), dtype=dtype)
    return x.new_empty((x.size(0), outputs), dtype=dtype)


def _implementation(
    row: Tensor | None,
    col: Tensor | None,
    layout: str,
    blocks: Tensor,
    x: Tensor,
    bias: Tensor | None,
    outputs: int,
    by_column: bool,
    dtype: torch.dtype,
    activation: str | None = None,
) -> Tensor:
    device = x.device
    if x.dim() != 2 or blocks.dim() != 3 or blocks.device != device:
        raise OperandError(
            f"block_linear: blocks of shape {tuple(blocks.shape)} on {blocks.device} cannot be applied to a "
            f"{tuple(x.shape)} tensor on {device}"
        )
    if bias is not None and (bias.shape != (outputs,) or bias.device != device):
        raise OperandError(
            f"block_linear: {outputs} outputs on {device} cannot take a bias of shape {tuple(bias.shape)} "
            f"on {bias.device}"
        )
    count, height, breadth = blocks.shape
    entries = Entries(row, col, layout)
    rows, columns = block_axes("block_linear", entries, (outputs, x.size(1)), (height, breadth), device)
    if count != rows.nnz:
        raise OperandError(f"block_linear: there are {count} blocks for {rows.nnz} entries")
    output = _empty_result(x, outputs, by_column, dtype)
    acc, is_empty = accumulation_dtype(x.dtype, blocks.dtype), count == 0 or output.numel() == 0
    if activation is not None:  # the CPU has `packed_linear` for this
        kernels = REFERENCE if is_empty or runs_cpp(x) else kernels_for(device, (x.dtype, blocks.dtype))
        kernels.block_linear(rows, columns, blocks, x, bias, acc, output, parse_activation(activation))
        return output
    if is_empty:
        return output.zero_() if bias is None else output.copy_(bias)
    kernels_for(device, (x.dtype, blocks.dtype)).block_linear(rows, columns, blocks, x, bias, acc, output)
    return output


OPERATOR = define_on_pattern(
    "block_linear(Tensor row, Tensor col, str layout, Tensor blocks, Tensor x, Tensor? bias, SymInt outputs, "
    "bool by_column, ScalarType dtype) -> Tensor",
    _implementation,
    lambda row, col, layout, blocks, x, bias, *result: _empty_result(x, *result),
)
# With an activation and no derivative, for inference on a GPU.
FUSED_OPERATOR = define_on_pattern(
    "fused_block_linear(Tensor row, Tensor col, str layout, Tensor blocks, Tensor x, Tensor? bias, "
    "SymInt outputs, bool by_column, ScalarType dtype, str activation) -> Tensor",
    _implementation,
    lambda row, col, layout, blocks, x, bias, *result: _empty_result(x, *result[:-1]),
)
OPERATORS = (OPERATOR, FUSED_OPERATOR)


def is_by_column(x: Tensor) -> bool:
    """So that a gradient can be laid out like its tensor."""
    return surely(x.stride(0) == 1) and not surely(x.stride(1) == 1)


class BlockLinear(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return quickest(OPERATOR, *arguments[:2], *arguments[3:6])(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        row, col, ctx.layout, blocks, x, bias, *ctx.result = inputs
        ctx.set_materialize_grads(False)
        ctx.like_x = x.size(1), is_by_column(x), x.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        ctx.save_for_forward(row, col, blocks, x)
        ctx.save_for_backward(row, col, blocks, x if ctx.needs_input_grad[3] else None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        row, col, blocks, x = ctx.saved_tensors
        entries, (by_blocks, by_x, by_bias) = Entries(row, col, ctx.layout), tangents[3:6]
        pairs = [(blocks, by_x)] * (by_x is not None) + [(by_blocks, x)] * (by_blocks is not None)
        terms = [block_linear(entries, *pair, None, *ctx.result) for pair in pairs]
        if by_bias is not None:
            terms.append(by_bias.to(ctx.result[2]).expand(x.size(0), -1).contiguous())
        return functools.reduce(torch.add, terms)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        if any(dim is not None for dim in (*dims[:4], dims[5])):
            return one_at_a_time(BlockLinear.apply, info, dims, arguments), 0
        x = arguments[4].movedim(dims[4], 0)  # the batch becomes more samples
        flat = BlockLinear.apply(*arguments[:4], x.flatten(0, 1), *arguments[5:])
        return flat.unflatten(0, x.shape[:2]), 0


def block_linear(
    entries: Entries,
    blocks: Tensor,
    x: Tensor,
    bias: Tensor | None,
    outputs: int,
    by_column: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Differentiable, for real dtypes. Sums in float32 or wider, and rounds once, to `dtype` or that of `x`.

    With `by_column`, the transpose of the result is contiguous.
    """
    call: Callable[..., Tensor] = (
        BlockLinear.apply if needs_autograd(blocks, x, bias) else BlockLinear.forward
    )
    return call(*entries, blocks, x, bias, outputs, by_column, dtype or x.dtype)


@cost_of(OPERATOR)
def _cost(result: Any, row: Any, col: Any, layout: str, blocks: Any, x: Any, bias: Any, *_: Any) -> Cost:
    """Like a dense product, it reads each operand once: a panel of `x` stays in the cache."""
    flops = 2 * math.prod(blocks.shape) * x.shape[0] + (0 if bias is None else math.prod(result.shape))
    lookups = blocks.shape[0] if tuple(blocks.shape[1:]) == (1, 1) else 0
    return Cost(flops, size_of(row, col, blocks, x, bias), size_of(result), lookups=lookups)


@cost_of(FUSED_OPERATOR)
def _fused_cost(result: Any, *arguments: Any) -> Cost:
    return with_epilogue(_cost(result, *arguments), result, arguments[-1], ())
