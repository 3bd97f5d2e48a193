"""segment_reduce in Triton.

A program sums a tile of rows x columns. Rows are taken as the schedule orders them, so that those of one tile
finish together. A long row is first cut into pieces, which a launch of the same kernel sums as if they were
rows; the row then adds its pieces. Where rows are narrow, several lanes share the entries of each. There are
no atomics, so a tile gives the same results on every run.

Borrowed CSR indices serve once, so they are not worth a copy and a schedule. The kernel checks them as it
reads them, and takes the rows as they come.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype, index_dtype
from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels import axis, streams, tuning
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.index_checks import checked_axis
from sparse_dispatch.lowering.kernels.triton.launch import (
    ACCUMULATORS,
    ASSERTING,
    cdiv,
    in_vectors,
    launch,
    repeated_launch,
    require,
    vector_of,
)
from sparse_dispatch.lowering.kernels.triton.pointwise import epilogue_function, vectors_in
from sparse_dispatch.lowering.kernels.triton.schedule import (
    has_pieces,
    lanes_for,
    new_partials,
    piece_record,
    read_record,
    row_of_piece,
    row_record,
)
from sparse_dispatch.lowering.torch_internals import hint_of, is_traced, outside_every_mode

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_ROWS = 512, 128, 128
LEAST_TUNED = 1 << 18  # products of entries and columns; fewer take no longer than their launch
STOCK = "cuSPARSE"


@triton.jit
def _add_spans(
    acc: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    index: tl.tensor,
    bound: tl.tensor,
    order: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Each lane takes every LANES-th entry from its own `begin`."""
    longest, done, in_range = tl.max(end - begin), 0, begin == begin
    while done < longest:
        for step in tl.static_range(UNROLL):
            live = done + step * LANES < end - begin
            k = begin + done + step * LANES
            source = k if index is None else tl.load(index + k, live, other=0)
            if bound is not None:
                in_range &= ~live | ((source >= 0) & (source < bound))
                live &= in_range
            term = tl.load(x + source.to(tl.int64) * x_stride + column, live & (column < width), other=0)
            term = term.to(acc.dtype)
            if weights is not None:
                at = k if order is None else tl.load(order + k, live, other=0)
                term *= tl.load(weights + at, live, other=0).to(acc.dtype)
            acc += term
        done += UNROLL * LANES
    if bound is not None:
        require(in_range, "a column index is out of range")
    return acc


@triton.jit
def _record_in_place(
    offsets: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    nnz: tl.tensor,
    PIECE: tl.constexpr,
    ARE_PIECES: tl.constexpr,
) -> tl.tuple:
    row = row_of_piece(offsets, size, slot, PIECE) if ARE_PIECES else slot
    begin, end = tl.load(offsets + row, live, other=0), tl.load(offsets + row + 1, live, other=0)
    valid = (begin >= 0) & (begin <= end) & (end <= nnz)
    valid &= ((row != 0) | (begin == 0)) & ((row != size - 1) | (end == nnz))
    require(valid | ~live, "row offsets must run from 0 to the number of entries, and not decrease")
    begin, length = tl.where(valid, begin, 0), tl.where(valid, end - begin, 0)
    if ARE_PIECES:
        record = piece_record(slot, row, begin, length, PIECE)
    else:
        record = row_record(row, begin, length, PIECE)
    return record


@triton.jit(do_not_specialize=["size", "count", "nnz", "bound"])
def segment_reduce_kernel(
    spans: tl.tensor,
    size: tl.tensor,
    nnz: tl.tensor,
    index: tl.tensor,
    bound: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    partials: tl.tensor,
    width: tl.tensor,
    operands: tl.tuple,
    strides: tl.tuple,
    outputs: tl.tuple,
    EPILOGUE: tl.constexpr,
    ARE_PIECES: tl.constexpr,
    PIECE: tl.constexpr,
    ACC: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    width, x_stride = in_vectors(width, VECTOR), in_vectors(x_stride, VECTOR)
    column_tiles = tl.cdiv(width, COLUMNS)
    first_slot = (tl.program_id(0) // column_tiles).to(tl.int64) * ROWS
    slot, lane = (
        first_slot + tl.arange(0, ROWS * LANES)[:, None] // LANES,
        tl.arange(0, ROWS * LANES)[:, None] % LANES,
    )
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, acc = slot < count, tl.zeros((ROWS * LANES, COLUMNS), ACC)
    if spans is None:  # row k has entry k alone
        record = (slot, slot, slot + live, slot, slot)
    elif bound is None:
        record = read_record(spans, slot + size * ARE_PIECES, live)
    else:
        record = _record_in_place(spans, slot, live, size, nnz, PIECE, ARE_PIECES)
    row, begin, end, first, last = record
    if partials is not None:
        acc = _add_spans(
            acc, first + lane, last, None, None, None, None, partials, width, column, width, LANES, UNROLL
        )
    acc = _add_spans(
        acc, begin + lane, end, index, bound, order, weights, x, x_stride, column, width, LANES, UNROLL
    )
    if LANES > 1:
        acc = tl.sum(tl.reshape(acc, (ROWS, LANES, COLUMNS)), 1)
        row = first_slot + tl.arange(0, ROWS)[:, None]
        live = row < count
        if bound is None:
            row = read_record(spans, row + size * ARE_PIECES, live)[0]
    EPILOGUE(acc, row, column, live & (column < width), width, operands, strides, outputs)


class Tile(NamedTuple):
    rows: int
    lanes: int
    columns: int
    unroll: int

    @staticmethod
    def of(columns: int, lanes: int, elements: int = _TILE_ELEMENTS) -> "Tile":
        rows = max(min(elements // columns, _MOST_ROWS) // lanes, 1)
        return Tile(rows, lanes, columns, 4 if lanes == 1 else 2)


@functools.cache
def tiles_for(width: int) -> tuple[Tile, ...]:
    """The default, and then tiles for longer rows, and for shorter ones."""
    columns = triton.next_power_of_2(min(width, _MOST_COLUMNS))
    for_long_rows = Tile.of(columns, min(max(128 // columns, 4), 32))
    for_short_rows = Tile.of(columns, 1, 2 * _TILE_ELEMENTS)._replace(unroll=2)
    return Tile.of(columns, lanes_for(columns)), for_long_rows, for_short_rows


class Rows(NamedTuple):
    """A pattern as the kernel reads it. The first six are its arguments."""

    spans: Tensor | None  # a schedule, or offsets that are not checked if there is a `bound`
    size: int
    nnz: int
    ids: Tensor | None
    bound: int | None
    order: Tensor | None
    offsets: Tensor | None
    pieces: int

    @staticmethod
    def of(row: Axis, col: Axis) -> "Rows":
        if row.stored is None:
            return Rows(None, row.size, row.nnz, row.grouped_ids(col), None, None, None, 0)
        (offsets, order), ids = row.grouping, row.grouped_ids(col)
        return Rows(row.schedule, row.size, row.nnz, ids, None, order, offsets, row.piece_count)

    @staticmethod
    def in_place(offsets: Tensor, ids: Tensor, columns: int) -> "Rows":
        nnz = ids.size(0)
        return Rows(offsets, offsets.size(0) - 1, nnz, ids, columns, None, offsets, nnz // axis.PIECE)


def sum_segments(
    rows: Rows,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    tile: Tile,
    epilogue: Any,
    *arguments: Any,
    launchers: Sequence[Callable[..., Any]] = (launch, launch),
) -> None:
    """Hands the sums to a Triton function, with `arguments` as its operands, strides and outputs.

    The `launchers` are for the rows and for the pieces.
    """
    device, width, stride, partials = x.device, x.size(1), x.stride(0), None
    constants = {
        "PIECE": axis.PIECE,
        "ACC": ACCUMULATORS[acc],
        "VECTOR": vector_of(width, stride),
        "ROWS": tile.rows,
        "LANES": tile.lanes,
        "COLUMNS": tile.columns,
        "UNROLL": tile.unroll,
        **({} if rows.bound is None else ASSERTING),
    }

    def run(count: int, then: Any, are_pieces: int, *rest: Any) -> None:
        programs = cdiv(count, tile.rows) * cdiv(width, tile.columns)
        given = *rows[:6], count, weights, x, stride, *rest
        launchers[are_pieces](
            segment_reduce_kernel, device, programs, *given, EPILOGUE=then, ARE_PIECES=are_pieces, **constants
        )

    if has_pieces(rows.pieces):
        partials = new_partials(x, rows.pieces, width, acc)
        run(rows.pieces, _STORE, 1, None, width, (), (), (partials,))
    run(rows.size, epilogue, 0, partials, width, *arguments)


_STORE = epilogue_function(IDENTITY, ())


def _by_stock(rows: Rows, weights: Tensor, x: Tensor, output: Tensor) -> None:
    offsets: Any = rows.offsets
    ids: Any = rows.ids
    shape = rows.size, x.size(0)
    if rows.bound is not None:  # cuSPARSE checks nothing
        offsets = checked_axis(offsets, shape[0], rows.nnz, True, "row", False, False).stored
        ids = checked_axis(ids, shape[1], rows.nnz, False, "column", False, False).stored
    values = weights.detach() if rows.order is None else weights.detach().index_select(0, rows.order)
    matrix = torch.sparse_csr_tensor(
        offsets.int(), ids.int(), values, shape, device=x.device, check_invariants=False
    )
    torch.mm(matrix, x.detach(), out=output)


def _suits_stock(rows: Rows, weights: Tensor | None, x: Tensor, acc: torch.dtype) -> bool:
    """It would sum half precision in half precision, and refuses more entries than elements."""
    if is_traced(x) or weights is None or rows.ids is None or not weights.dtype == x.dtype == acc:
        return False
    return max(rows.nnz, rows.size, x.size(0)) < 2**31 and rows.nnz <= rows.size * x.size(0)


def _multiply(rows: Rows, weights: Any, x: Tensor, acc: torch.dtype, output: Tensor, way: Any) -> None:
    if way is STOCK:
        return _by_stock(rows, weights, x, output)
    sum_segments(rows, weights, x, acc, way, _STORE, (), (), (output,))


def _stand_ins(size: int, nnz: int, weights: Tensor | None, x: Tensor) -> list[Any]:
    """The compiler knows only sizes. These rows are equally long, and their ids are scattered."""
    device, columns = x.device, hint_of(x.size(0)) or size
    offsets = torch.arange(size + 1, device=device) * nnz // size
    ids = torch.arange(nnz, device=device) * 1_000_003 % columns
    row = Axis(offsets.to(index_dtype(nnz)), size, nnz, device, compressed=True)
    rows = Rows.of(row, Axis(ids.to(index_dtype(columns)), columns, nnz, device))
    ones = None if weights is None else torch.ones(nnz, dtype=weights.dtype, device=device)
    return [rows, ones, torch.ones((columns, int(x.size(1))), dtype=x.dtype, device=device)]


def way_for(rows: Rows, weights: Tensor | None, x: Tensor, acc: torch.dtype, is_plain: bool = False) -> Any:
    """A tile, or STOCK if the product `is_plain`. Trials have no epilogue, and write to scratch memory."""
    tiles = tiles_for(width := int(x.size(1)))
    if rows.spans is None:
        return Tile.of(tiles[0].columns, 1)._replace(unroll=1)
    size, nnz = hint_of(rows.size) or 1, hint_of(rows.nnz) or 0
    if nnz * width < LEAST_TUNED:
        return tiles[0]
    ways = (*tiles, STOCK) if is_plain and _suits_stock(rows, weights, x, acc) else tiles
    kind = rows.bound is None, rows.order is None, x.dtype, None if weights is None else weights.dtype
    problem = "segment_reduce", len(ways), width, nnz.bit_length() // 2, (nnz // size).bit_length(), *kind

    operands: list[Any] = [] if is_traced(x) else [rows, weights, x]

    def try_out(way: Any) -> None:
        with outside_every_mode():
            operands[:] = operands or _stand_ins(size, nnz, weights, x)
            _multiply(*operands, acc, operands[2].new_empty((size, width)), way)  # type: ignore[call-arg]

    return tuning.quickest_of(x.device, problem, ways, try_out)


def reduce_rows(
    rows: Rows,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Program,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    if epilogue is IDENTITY:
        way = way_for(rows, weights, x, acc, is_plain=outputs[0].dtype == x.dtype)
        return _multiply(rows, weights, x, acc, outputs[0], way)
    function, strides = (
        epilogue_function(epilogue, vectors_in(operands)),
        tuple(t.stride(0) for t in operands),
    )
    tile = way_for(rows, weights, x, acc)
    sum_segments(rows, weights, x, acc, tile, function, tuple(operands), strides, tuple(outputs))


def prepared_rows(
    pattern: tuple[Any, Any], weights: Tensor, x: Tensor
) -> Callable[[Tensor, Tensor], Tensor | None]:
    """Of two axes, or of CSR arrays to read in place; see Note [Prepared calls]."""
    device, acc = x.device, accumulation_dtype(x.dtype, weights.dtype)
    rows = Rows.of(*pattern) if isinstance(pattern[0], Axis) else Rows.in_place(*pattern, x.size(0))
    shape, stream = (rows.size, *x.shape[1:]), streams.current_stream(device)
    launchers: dict[Hashable, Any] = defaultdict(lambda: (repeated_launch(), repeated_launch()))
    indices = [t for t in (rows.spans, rows.ids) if t is not None]

    def call(weights: Tensor, x: Tensor) -> Tensor | None:
        if rows.bound is None and (streams.current_stream(device) != stream or streams.is_capturing(device)):
            return None  # each derives its own schedule
        result = output = x.new_empty(shape)
        if len(shape) == 1:
            x, output = x.unsqueeze(1), output.unsqueeze(1)
        if (way := way_for(rows, weights, x, acc, is_plain=True)) is STOCK:
            _by_stock(rows, weights, x, output)
        else:
            form = way, x.stride(0), *[t.data_ptr() % 16 for t in (weights, x, *indices)]
            sum_segments(rows, weights, x, acc, way, _STORE, (), (), (output,), launchers=launchers[form])
        return result

    return call


def segment_reduce(row: Axis, col: Axis, *rest: Any) -> None:
    reduce_rows(Rows.of(row, col), *rest)


def segment_reduce_in_place(
    offsets: Tensor, ids: Tensor, weights: Tensor | None, x: Tensor, *rest: Any
) -> None:
    reduce_rows(Rows.in_place(offsets, ids, x.size(0)), weights, x, *rest)
