"""segment_argmax in Triton. A program searches a tile of rows x columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, launch

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_ROWS = 512, 128, 64


@triton.jit
def segment_argmax_kernel(
    offsets: tl.tensor,
    index: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    nnz: tl.tensor,
    width: tl.tensor,
    output: tl.tensor,
    SIGN: tl.constexpr,
    ACC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    begin, end = tl.load(offsets + row, row < rows, other=0), tl.load(offsets + row + 1, row < rows, other=0)
    best, found = tl.zeros((ROWS, COLUMNS), ACC), tl.zeros((ROWS, COLUMNS), tl.int64) + nnz
    longest = tl.max(end - begin)
    step = 0
    while step < longest:
        live, k = step < end - begin, begin + step
        source = k if index is None else tl.load(index + k, live, other=0)
        entry = k if order is None else tl.load(order + k, live, other=0)
        term = tl.load(x + source.to(tl.int64) * x_stride + column, live & (column < width), other=0)
        term = term.to(ACC) * SIGN
        if weights is not None:
            term *= tl.load(weights + entry, live, other=0).to(ACC)
        better = live & ((found == nnz) | (term > best) | ((term != term) & (best == best)))
        best, found = tl.where(better, term, best), tl.where(better, entry.to(tl.int64), found)
        step += 1
    tl.store(output + row * width + column, found, (row < rows) & (column < width))


def segment_argmax(
    row: Axis, col: Axis, weights: Tensor | None, x: Tensor, sign: int, acc: torch.dtype, output: Tensor
) -> None:
    (offsets, order), width = row.grouping, x.size(1)
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    rows = min(_TILE_ELEMENTS // columns, _MOST_ROWS)
    launch(
        segment_argmax_kernel,
        x.device,
        triton.cdiv(row.size, rows) * triton.cdiv(width, columns),
        *(offsets, row.grouped_ids(col), order, weights, x, x.stride(0), row.size, row.nnz, width, output),
        SIGN=sign,
        ACC=ACCUMULATORS[acc],
        ROWS=rows,
        COLUMNS=columns,
    )
