"""block_linear in Triton. A program owns a tile of samples x outputs, so there are no atomics.

Blocks that fill enough of a tile go to `tl.dot`. Smaller ones, and float64, are taken one weight at a time,
from a transposed input, so that neighbouring threads read neighbouring samples.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.triton.block_tiles import (
    LEAST_TILE,
    add_product,
    dot_constants,
    suits_dot,
)
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, launch
from sparse_dispatch.lowering.kernels.triton.pointwise import activation_function
from sparse_dispatch.lowering.torch_internals import hint_of

_TILE_ELEMENTS, _MOST_SAMPLES, _MOST_OUTPUTS, _UNROLL = 512, 64, 64, 2


@triton.jit
def _finish(
    acc: tl.tensor,
    sample: tl.tensor,
    feature: tl.tensor,
    samples: tl.tensor,
    is_feature: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    strides: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> None:
    if bias is not None:
        acc += tl.load(bias + feature, is_feature, other=0).to(acc.dtype)
    if ACTIVATION is not None:
        acc = ACTIVATION(acc)
    target = output + sample * strides[0] + feature * strides[1]
    tl.store(target, acc.to(output.dtype.element_ty), (sample < samples) & is_feature)


@triton.jit
def block_linear_kernel(
    offsets: tl.tensor,
    index: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    block_strides: tl.tuple,
    x: tl.tensor,
    x_strides: tl.tuple,
    bias: tl.tensor,
    output: tl.tensor,
    output_strides: tl.tuple,
    samples: tl.tensor,
    block_rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    BREADTH: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    BANDS: tl.constexpr = (HEIGHT + DOWN - 1) // DOWN
    STEPS: tl.constexpr = (BREADTH + ACROSS - 1) // ACROSS
    program = tl.program_id(0).to(tl.int64)
    block_row = program // BANDS % block_rows
    i = program % BANDS * DOWN + tl.arange(0, DOWN)[None, :]
    sample = program // BANDS // block_rows * SAMPLES + tl.arange(0, SAMPLES)[:, None]
    begin = tl.load(offsets + block_row).to(tl.int64)
    acc = tl.zeros((SAMPLES, DOWN), tl.float32)
    j = tl.arange(0, ACROSS)
    # Each step moves these by a scalar, which saves registers.
    inputs = x + sample * x_strides[0] + j[None, :].to(tl.int64) * x_strides[1]
    weights = blocks + i * block_strides[1] + j[:, None].to(tl.int64) * block_strides[2]
    for step in range((tl.load(offsets + block_row + 1) - begin) * STEPS):
        k, first = begin + step // STEPS, step % STEPS * ACROSS
        feature = tl.load(index + k).to(tl.int64) * BREADTH + first
        block = k if order is None else tl.load(order + k).to(tl.int64)
        inside = j < (ACROSS if BREADTH % ACROSS == 0 else BREADTH - first)
        left = tl.load(inputs + feature * x_strides[1], (sample < samples) & inside[None, :], other=0)
        shift = block * block_strides[0] + first * block_strides[2]
        right = tl.load(weights + shift, (i < HEIGHT) & inside[:, None], other=0)
        acc = add_product(acc, left, right, OPERAND, PRECISION)
    _finish(
        acc, sample, block_row * HEIGHT + i, samples, i < HEIGHT, bias, output, output_strides, ACTIVATION
    )


@triton.jit
def entry_linear_kernel(
    offsets: tl.tensor,
    index: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    block_strides: tl.tuple,
    x: tl.tensor,
    x_stride: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    output_strides: tl.tuple,
    samples: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    HEIGHT: tl.constexpr,
    BREADTH: tl.constexpr,
    ACC: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SAMPLES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(outputs, OUTPUTS)
    feature = program % tiles * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    sample = program // tiles * SAMPLES + tl.arange(0, SAMPLES)[None, :]
    is_feature = feature < outputs
    begin = tl.load(offsets + feature // HEIGHT, is_feature, other=0).to(tl.int64)
    terms = (tl.load(offsets + feature // HEIGHT + 1, is_feature, other=0) - begin) * BREADTH
    longest = tl.max(terms)
    acc = tl.zeros((OUTPUTS, SAMPLES), ACC)
    done = longest * 0
    while done < longest:
        for step in tl.static_range(UNROLL):
            live = done + step < terms
            k, j = begin + (done + step) // BREADTH, (done + step) % BREADTH
            source = tl.load(index + k, live, other=0).to(tl.int64) * BREADTH + j
            at = k if order is None else tl.load(order + k, live, other=0).to(tl.int64)
            weight = (
                blocks + at * block_strides[0] + feature % HEIGHT * block_strides[1] + j * block_strides[2]
            )
            term = tl.load(x + source * x_stride + sample, live & (sample < samples), other=0)
            acc += term.to(ACC) * tl.load(weight, live, other=0).to(ACC)
        done += UNROLL
    _finish(acc, sample, feature, samples, is_feature, bias, output, output_strides, ACTIVATION)


def block_linear(
    row: Axis,
    col: Axis,
    blocks: Tensor,
    x: Tensor,
    bias: Tensor | None,
    acc: torch.dtype,
    output: Tensor,
    activation: Program = IDENTITY,
) -> None:
    (samples, outputs), (_, height, breadth) = output.shape, blocks.shape
    matrix = (row.grouping.offsets, row.grouped_ids(col), row.grouping.order, blocks, blocks.stride())
    result = (None if bias is None else bias.contiguous(), output, output.stride(), samples)
    then = None if activation is IDENTITY else activation_function(activation)
    if suits_dot(height, breadth, acc):
        constants = dot_constants(samples, height, breadth, x, blocks)
        if constants["OPERAND"] == tl.float32:  # a longer step spills
            constants["ACROSS"] = LEAST_TILE
        programs = (
            triton.cdiv(samples, constants["SAMPLES"]) * row.size * triton.cdiv(height, constants["DOWN"])
        )
        arguments = (*matrix, x, x.stride(), *result, row.size)
        return launch(block_linear_kernel, x.device, programs, *arguments, ACTIVATION=then, **constants)
    features = as_rows(x.t())
    tile = min(triton.next_power_of_2(hint_of(samples) or _MOST_SAMPLES), _MOST_SAMPLES)
    rows = min(_TILE_ELEMENTS // tile, _MOST_OUTPUTS)
    launch(
        entry_linear_kernel,
        x.device,
        triton.cdiv(samples, tile) * triton.cdiv(outputs, rows),
        *(*matrix, features, features.stride(0), *result, outputs),
        ACTIVATION=then,
        HEIGHT=height,
        BREADTH=breadth,
        ACC=ACCUMULATORS[acc],
        OUTPUTS=rows,
        SAMPLES=tile,
        UNROLL=_UNROLL,
    )
