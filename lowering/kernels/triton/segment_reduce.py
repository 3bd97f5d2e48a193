"""segment_reduce in Triton.

A program sums a tile of rows x columns. Rows are taken as the schedule orders them, so that those of one tile
finish together. A long row is first cut into pieces, which a launch of the same kernel sums as if they were
rows; the row then adds its pieces. There are no atomics, so results are the same on every run.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import IDENTITY, Epilogue
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, launch
from sparse_dispatch.lowering.kernels.triton.pointwise import epilogue_function
from sparse_dispatch.lowering.kernels.triton.schedule import schedule_of

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_ROWS, _UNROLL = 512, 128, 128, 4


@triton.jit
def _add_spans(
    acc: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    index: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    longest = tl.max(end - begin)
    done = 0
    while done < longest:
        for step in tl.static_range(UNROLL):
            live = done + step < end - begin
            k = begin + done + step
            source = k if index is None else tl.load(index + k, live, other=0)
            term = tl.load(x + source.to(tl.int64) * x_stride + column, live & (column < width), other=0)
            term = term.to(acc.dtype)
            if weights is not None:
                at = k if order is None else tl.load(order + k, live, other=0)
                term *= tl.load(weights + at, live, other=0).to(acc.dtype)
            acc += term
        done += UNROLL
    return acc


@triton.jit
def _field(spans: tl.tensor, slot: tl.tensor, NUMBER: tl.constexpr, live: tl.tensor) -> tl.tensor:
    return tl.load(spans + slot * 5 + NUMBER, live, other=0)


@triton.jit(do_not_specialize=["span_count"])
def segment_reduce_kernel(
    spans: tl.tensor,
    span_count: tl.tensor,
    index: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    partials: tl.tensor,
    width: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    outputs: tl.tuple,
    EPILOGUE: tl.constexpr,
    ACC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, COLUMNS)
    slot = (tl.program_id(0) // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, acc = slot < span_count, tl.zeros((ROWS, COLUMNS), ACC)
    if partials is not None:
        first, last = _field(spans, slot, 3, live), _field(spans, slot, 4, live)
        acc = _add_spans(acc, first, last, None, None, None, partials, width, column, width, UNROLL)
    if spans is None:  # row k has entry k alone
        row, begin, end = slot, slot, slot + live
    else:
        row = _field(spans, slot, 0, live).to(tl.int64)
        begin, end = _field(spans, slot, 1, live), _field(spans, slot, 2, live)
    acc = _add_spans(acc, begin, end, index, order, weights, x, x_stride, column, width, UNROLL)
    EPILOGUE(acc, row, column, live & (column < width), width, operands, strides, outputs)


def sum_segments(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Any,
    arguments: tuple[Any, Any, Any],
    whole_rows: bool = False,
) -> None:
    """Hands the sums to a Triton function, with `arguments` as its operands, strides and outputs."""
    width, order = x.size(1), None if row.stored is None else row.grouping.order
    columns = triton.next_power_of_2(width if whole_rows else min(width, _MOST_COLUMNS))
    rows = min(max(_TILE_ELEMENTS // columns, 1), _MOST_ROWS)
    product = (row.grouped_ids(col), order, weights, x, x.stride(0))

    def sum_spans(spans: Tensor | None, partials: Tensor | None, then: Any, arguments: Any) -> None:
        count = row.size if spans is None else len(spans)
        launch(
            segment_reduce_kernel,
            x.device,
            triton.cdiv(count, rows) * triton.cdiv(width, columns),
            *(spans, count, *product, partials, width, *arguments),
            EPILOGUE=then,
            ACC=ACCUMULATORS[acc],
            ROWS=rows,
            COLUMNS=columns,
            UNROLL=1 if spans is None else _UNROLL,
        )

    if row.stored is None:
        return sum_spans(None, None, epilogue, arguments)
    schedule, partials = schedule_of(row), None
    if len(schedule.pieces):
        partials = x.new_empty((len(schedule.pieces), width), dtype=acc)
        sum_spans(schedule.pieces, None, epilogue_function(IDENTITY, ()), ((), (), (partials,)))
    sum_spans(schedule.rows, partials, epilogue, arguments)


def segment_reduce(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    function = epilogue_function(epilogue, tuple(t.stride(1) == 1 for t in operands))
    strides = tuple(t.stride(0) for t in operands)
    sum_segments(row, col, weights, x, acc, function, (tuple(operands), strides, tuple(outputs)))
