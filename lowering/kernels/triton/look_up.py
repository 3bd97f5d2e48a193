"""look_up in Triton. A program finds its feature in a list of records, and pools a tile of its bags."""

import array
import statistics
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype, name_of
from sparse_dispatch.lowering.ir.updates import SKIPPED
from sparse_dispatch.lowering.kernels.features import FIELDS, MODES, ROWS, Place, Plan, Results, fields_of
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, ASSERTING, launch, require
from sparse_dispatch.lowering.kernels.triton.records import on_device, pointer, record_holding, spread

_TILE_ELEMENTS, _MOST_COLUMNS, _MOST_BAGS = 512, 128, 64
_SKIPPED, _FIELDS = tl.constexpr(SKIPPED), tl.constexpr(FIELDS)
_ROWS, _MEAN, _MAX = (tl.constexpr(MODES[mode]) for mode in (ROWS, "mean", "max"))


@triton.jit
def _index_at(address: tl.tensor, at: tl.tensor, size: tl.tensor, live: tl.tensor) -> tl.tensor:
    size = spread(size, at)
    wide = tl.load(pointer(address, tl.int64) + at, live & (size == 8), other=0)
    return wide + tl.load(pointer(address, tl.int32) + at, live & (size == 4), other=0).to(tl.int64)


@triton.jit
def _start_of(feature: tl.tensor, bag: tl.tensor) -> tl.tensor:
    """As in csrc/look_up.h, whose fields these are."""
    offsets, stride, size = tl.load(feature + 8), tl.load(feature + 9), tl.load(feature + 10)
    count, bag_size, nnz = tl.load(feature + 13), tl.load(feature + 14), tl.load(feature + 16)
    given = _index_at(offsets, bag * stride, size, bag < count)
    given = tl.where(bag < count, given, tl.where(count > 0, nnz, 0))
    return tl.where(size > 0, given, bag * bag_size)


@triton.jit
def _id_at(feature: tl.tensor, bag: tl.tensor, k: tl.tensor, live: tl.tensor) -> tl.tuple:
    """And whether it is in range."""
    at = bag * tl.load(feature + 6) + k * tl.load(feature + 5)
    ids = _index_at(tl.load(feature + 4), at, tl.load(feature + 7), live)
    return ids, (ids >= 0) & (ids < tl.load(feature + 2))


@triton.jit(do_not_specialize=["count", "total"])
def look_up_kernel(
    records: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
    total: tl.tensor,
    scales: tl.tensor,
    DTYPE: tl.constexpr,
    ACC: tl.constexpr,
    HAS_MAX: tl.constexpr,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_programs = records + count * _FIELDS
    number = record_holding(first_programs, count, tl.program_id(0))
    feature = records + number * _FIELDS
    table, table_stride, width = pointer(tl.load(feature), DTYPE), tl.load(feature + 1), tl.load(feature + 3)
    weights, weight_stride = tl.load(feature + 11), tl.load(feature + 12)
    bags, nnz, first = tl.load(feature + 15), tl.load(feature + 16), tl.load(feature + 17)
    mode, padding = tl.load(feature + 18), tl.load(feature + 19)
    out, out_stride = pointer(tl.load(feature + 20), DTYPE), tl.load(feature + 21)

    # One more bag has the ids that are in none.
    bag = (tl.program_id(0) - tl.load(first_programs + number)) * BAGS + tl.arange(0, BAGS)[:, None]
    begin, end = _start_of(feature, bag), tl.where(bag < bags, _start_of(feature, bag + 1), nnz)
    valid = (begin >= 0) & (begin <= end) & (end <= nnz) & ((bag != 0) | (begin == 0))
    require(valid | (bag > bags), "bag offsets must start at 0, not decrease, and not pass the number of ids")
    length = tl.where(valid & (bag <= bags), end - begin, 0)
    longest, size = tl.max(length), tl.zeros((BAGS, 1), tl.int64)

    start = tl.full((), 0, tl.int64)
    while (start < width) | (start == 0):
        column = start + tl.arange(0, COLUMNS)[None, :]
        acc, winner = tl.zeros((BAGS, COLUMNS), ACC), tl.full((BAGS, COLUMNS), -1, tl.int64)
        size, done = tl.zeros((BAGS, 1), tl.int64), tl.full((), 0, tl.int64)
        while done < longest:
            k, live = begin + done, (done < length) & (bag < bags)
            ids, in_range = _id_at(feature, bag, k, live)
            live &= in_range & ((ids != padding) | (spread(mode, bag) == _ROWS))
            x = tl.load(table + ids * table_stride + column, live & (column < width), other=0).to(ACC)
            summed = acc + x * tl.load(
                pointer(weights, ACC) + k * weight_stride, live & (spread(weights, bag) != 0), other=1
            )
            if HAS_MAX:
                wins = live & ((winner < 0) | (x > acc) | ((x != x) & (acc == acc)))
                summed, winner = (
                    tl.where(mode == _MAX, tl.where(wins, x, acc), summed),
                    tl.where(wins, k, winner),
                )
            acc = summed
            size += live.to(tl.int64)
            done += 1
        mask = (bag < bags) & (column < width)
        acc = tl.where(mode == _MEAN, acc / tl.maximum(size, 1).to(ACC), acc)
        tl.store(out + bag * out_stride + column, acc.to(DTYPE), mask)
        if HAS_MAX:
            winners = tl.load(feature + 22)
            tl.store(
                pointer(winners, tl.int64) + bag * width + column, winner, mask & (spread(winners, bag) != 0)
            )
        start += COLUMNS

    share, done = tl.where(mode == _MEAN, 1 / tl.maximum(size, 1).to(ACC), 1), tl.full((), 0, tl.int64)
    while done < longest:
        step = done + tl.arange(0, COLUMNS)[None, :]
        at, there = begin + step, step < length
        found, is_row = _id_at(feature, bag, at, there)
        require(is_row | ~there, "an id is out of range for its table")
        if entries is not None:
            is_kept = is_row & (found != padding) & (bag < bags)
            tl.store(entries + first + at, tl.where(is_kept, found, _SKIPPED), there)
            tl.store(entries + total + first + at, tl.where(bag < bags, bag, 0) + step * 0, there)
        if scales is not None:
            given = tl.load(
                pointer(weights, ACC) + at * weight_stride, there & (spread(weights, at) != 0), other=1
            )
            tl.store(scales + first + at, given * share, there)
        done += COLUMNS


def look_up(plan: Plan, tensors: Sequence[Tensor], places: dict[int, Place], results: Results) -> None:
    output, count = results.outputs[0], len(plan.features)
    usual = statistics.median_high(places[number].width for number in range(count))
    columns = triton.next_power_of_2(min(max(usual, 1), _MOST_COLUMNS))
    has_max = any(feature.mode == "max" for feature in plan.features)  # its winners take registers too
    tile, programs = min(_TILE_ELEMENTS // columns, _MOST_BAGS) >> has_max, 0
    words = array.array("q", fields_of(plan, tensors, places, results))
    for number in range(count):
        words.append(programs)
        programs += places[number].bags // tile + 1
    records = on_device(words, output.device, [*tensors, *results.outputs, *results.winners.values()])
    launch(
        look_up_kernel,
        output.device,
        programs,
        *(records, count, results.entries, 0 if results.entries is None else results.entries.size(1)),
        results.scales,
        DTYPE=getattr(tl, name_of(output.dtype)),
        ACC=ACCUMULATORS[accumulation_dtype(output.dtype)],
        HAS_MAX=has_max,
        BAGS=tile,
        COLUMNS=columns,
        **ASSERTING,
    )
