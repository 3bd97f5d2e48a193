"""sampled_blocks in Triton. A program sums over all the samples, so there are no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.triton.block_tiles import add_product, dot_constants, suits_dot
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, launch
from sparse_dispatch.lowering.torch_internals import hint_of

_TILE_ELEMENTS, _MOST_SAMPLES, _MOST_ENTRIES = 1024, 64, 128


@triton.jit
def sampled_blocks_kernel(
    row: tl.tensor,
    col: tl.tensor,
    p: tl.tensor,
    p_strides: tl.tuple,
    q: tl.tensor,
    q_strides: tl.tuple,
    samples: tl.tensor,
    output: tl.tensor,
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
    k = program // (BANDS * STEPS)
    i = program // STEPS % BANDS * DOWN + tl.arange(0, DOWN)[:, None]
    j = program % STEPS * ACROSS + tl.arange(0, ACROSS)[None, :]
    p += (tl.load(row + k).to(tl.int64) * HEIGHT + i) * p_strides[1]
    q += (tl.load(col + k).to(tl.int64) * BREADTH + j) * q_strides[1]
    acc = tl.zeros((DOWN, ACROSS), tl.float32)
    for start in range(0, samples, SAMPLES):
        sample = start + tl.arange(0, SAMPLES).to(tl.int64)
        left = tl.load(
            p + sample[None, :] * p_strides[0], (i < HEIGHT) & (sample[None, :] < samples), other=0
        )
        right = tl.load(
            q + sample[:, None] * q_strides[0], (j < BREADTH) & (sample[:, None] < samples), other=0
        )
        acc = add_product(acc, left, right, OPERAND, PRECISION)
    target = output + (k * HEIGHT + i) * BREADTH + j
    tl.store(target, acc.to(output.dtype.element_ty), (i < HEIGHT) & (j < BREADTH))


@triton.jit
def sampled_entries_kernel(
    row: tl.tensor,
    col: tl.tensor,
    p: tl.tensor,
    p_stride: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    samples: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    BREADTH: tl.constexpr,
    ACC: tl.constexpr,
    ENTRIES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    live, k = entry < count, entry // (HEIGHT * BREADTH)
    i = tl.load(row + k, live, other=0).to(tl.int64) * HEIGHT + entry // BREADTH % HEIGHT
    j = tl.load(col + k, live, other=0).to(tl.int64) * BREADTH + entry % BREADTH
    left, right = p + i[:, None] * p_stride, q + j[:, None] * q_stride
    acc = tl.zeros((ENTRIES, SAMPLES), ACC)
    for start in range(0, samples, SAMPLES):
        sample = start + tl.arange(0, SAMPLES)[None, :]
        mask = live[:, None] & (sample < samples)
        acc += tl.load(left + sample, mask, other=0).to(ACC) * tl.load(right + sample, mask, other=0).to(ACC)
    tl.store(output + entry, tl.sum(acc, 1).to(output.dtype.element_ty), live)


def sampled_blocks(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    samples, (count, height, breadth) = p.size(0), output.shape
    if suits_dot(height, breadth, acc):
        constants = dot_constants(samples, height, breadth, p, q)
        programs = count * triton.cdiv(height, constants["DOWN"]) * triton.cdiv(breadth, constants["ACROSS"])
        arguments = (row.ids, col.ids, p, p.stride(), q, q.stride(), samples, output)
        return launch(sampled_blocks_kernel, p.device, programs, *arguments, **constants)
    p, q = as_rows(p.t()), as_rows(q.t())  # so that neighbouring threads read neighbouring samples
    tile = min(triton.next_power_of_2(hint_of(samples) or _MOST_SAMPLES), _MOST_SAMPLES)
    entries = min(_TILE_ELEMENTS // tile, _MOST_ENTRIES)
    launch(
        sampled_entries_kernel,
        p.device,
        triton.cdiv(output.numel(), entries),
        *(row.ids, col.ids, p, p.stride(0), q, q.stride(0), samples, output, output.numel()),
        HEIGHT=height,
        BREADTH=breadth,
        ACC=ACCUMULATORS[acc],
        ENTRIES=entries,
        SAMPLES=tile,
    )
