"""sampled_dot in Triton. Programs take equal numbers of entries, whatever the rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, cdiv, in_vectors, launch, vector_of

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_ENTRIES = 1024, 64, 256


@triton.jit(do_not_specialize=["nnz"])
def sampled_dot_kernel(
    row: tl.tensor,
    col: tl.tensor,
    nnz: tl.tensor,
    p: tl.tensor,
    p_stride: tl.tensor,
    q: tl.tensor,
    q_stride: tl.tensor,
    width: tl.tensor,
    output: tl.tensor,
    ACC: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width = in_vectors(width, VECTOR)
    p_stride, q_stride = in_vectors(p_stride, VECTOR), in_vectors(q_stride, VECTOR)
    k = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    live = k < nnz
    left = p + tl.load(row + k, live, other=0).to(tl.int64)[:, None] * p_stride
    right = q + tl.load(col + k, live, other=0).to(tl.int64)[:, None] * q_stride
    acc, tile = tl.zeros((ENTRIES, COLUMNS), ACC), 0
    while tile * COLUMNS < width:
        column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = live[:, None] & (column < width)
        acc += tl.load(left + column, mask, other=0).to(ACC) * tl.load(right + column, mask, other=0).to(ACC)
        tile += 1
    tl.store(output + k, tl.sum(acc, 1).to(output.dtype.element_ty), live)


def sampled_dot(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    width = int(p.size(1))
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    entries = min(_TILE_ELEMENTS // columns, _MOST_ENTRIES)
    launch(
        sampled_dot_kernel,
        p.device,
        cdiv(row.nnz, entries),
        *(row.ids, col.ids, row.nnz, p, p.stride(0), q, q.stride(0), width, output),
        ACC=ACCUMULATORS[acc],
        ENTRIES=entries,
        COLUMNS=columns,
        VECTOR=vector_of(width, p.stride(0), q.stride(0)),
    )
