"""segment_argmax in Triton. Rows are shared out as for segment_reduce, and a long one searches its pieces."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, cdiv, in_vectors, launch, vector_of
from sparse_dispatch.lowering.kernels.triton.schedule import has_pieces, new_partials, read_record

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_ROWS = 512, 128, 128


@triton.jit
def _is_better(term: tl.tensor, best: tl.tensor, found: tl.tensor, nnz: tl.tensor) -> tl.tensor:
    return (found == nnz) | (term > best) | ((term != term) & (best == best))


@triton.jit(do_not_specialize=["start", "span_count", "nnz", "sign", "are_pieces"])
def segment_argmax_kernel(
    spans: tl.tensor,
    start: tl.tensor,
    span_count: tl.tensor,
    index: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    nnz: tl.tensor,
    width: tl.tensor,
    sign: tl.tensor,
    piece_best: tl.tensor,
    piece_found: tl.tensor,
    output: tl.tensor,
    are_pieces: tl.tensor,
    ACC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    width, x_stride = in_vectors(width, VECTOR), in_vectors(x_stride, VECTOR)
    column_tiles = tl.cdiv(width, COLUMNS)
    slot = (tl.program_id(0) // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row = slot < span_count
    row, begin, end, first, last = read_record(spans, start + slot, is_row)
    best, found = tl.zeros((ROWS, COLUMNS), ACC), tl.zeros((ROWS, COLUMNS), tl.int64) + nnz
    most, done = tl.max(last - first), 0
    while done < most:
        held, at = (done < last - first) & (column < width), (first + done).to(tl.int64) * width + column
        theirs = tl.load(piece_best + at, held, other=0)
        wins = held & _is_better(theirs, best, found, nnz)
        best, found = tl.where(wins, theirs, best), tl.where(wins, tl.load(piece_found + at, held), found)
        done += 1
    longest, step = tl.max(end - begin), 0
    while step < longest:
        live, k = step < end - begin, begin + step
        source = k if index is None else tl.load(index + k, live, other=0)
        entry = k if order is None else tl.load(order + k, live, other=0)
        term = tl.load(x + source.to(tl.int64) * x_stride + column, live & (column < width), other=0)
        term = term.to(ACC) * sign
        if weights is not None:
            term *= tl.load(weights + entry, live, other=0).to(ACC)
        better = live & _is_better(term, best, found, nnz)
        best, found = tl.where(better, term, best), tl.where(better, entry.to(tl.int64), found)
        step += 1
    place, mask = row * width + column, is_row & (column < width)
    tl.store(output + place, found, mask)
    if are_pieces != 0:
        tl.store(piece_best + place, best, mask)


def segment_argmax(
    row: Axis, col: Axis, weights: Tensor | None, x: Tensor, sign: int, acc: torch.dtype, output: Tensor
) -> None:
    pieces, width = row.piece_count, int(x.size(1))
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    rows = min(_TILE_ELEMENTS // columns, _MOST_ROWS)
    product = (row.grouped_ids(col), row.grouping.order, weights, x, x.stride(0), row.nnz, width, sign)
    best, found = (new_partials(x, pieces, width, dtype) for dtype in (acc, torch.int64))
    for start, count, result in [(row.size, pieces, found)] * has_pieces(pieces) + [(0, row.size, output)]:
        launch(
            segment_argmax_kernel,
            x.device,
            cdiv(count, rows) * cdiv(width, columns),
            *(row.schedule, start, count, *product, best, found, result, int(result is found)),
            ACC=ACCUMULATORS[acc],
            ROWS=rows,
            COLUMNS=columns,
            VECTOR=vector_of(width, x.stride(0)),
        )
