"""Updates of rows in many tables, with one sort, and two launches for each size of tile.

Each table has its own range of keys, whose last stands for SKIPPED, so its terms stay together when sorted.
The first term of each run of equal keys then sums the run and updates the row. Before that, every aligned
piece of the sorted terms that lies within one run is summed, so that a hot row takes few steps.
"""

import array
import functools
import hashlib
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype, index_dtype, name_of
from sparse_dispatch.lowering.ir.updates import SKIPPED, Rule, program_of
from sparse_dispatch.lowering.kernels.indices import sort_keys
from sparse_dispatch.lowering.kernels.spans import SpanUpdates
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, ASSERTING, launch, require
from sparse_dispatch.lowering.kernels.triton.pointwise import jit_from_source, steps_source
from sparse_dispatch.lowering.kernels.triton.records import on_device, pointer, record_holding, spread
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS
from sparse_dispatch.lowering.kernels.triton.update_dense import round_stochastically

_NARROWEST, _TILE_ELEMENTS, _PIECE = 16, 512, 32
_SKIPPED = tl.constexpr(SKIPPED)
_FIRST_TABLE = 6  # in a table's record, after its first key, rows, width, first and last term, and seed


@triton.jit(do_not_specialize=["count"])
def list_terms_kernel(
    records: tl.tensor,
    count: tl.tensor,
    keys: tl.tensor,
    addresses: tl.tensor,
    scales: tl.tensor,
    WEIGHT: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """A record is a Span up to `nnz`, its stride in bytes; then its first term, first key and rows."""
    number = record_holding(records, count, tl.program_id(0))
    span = records + count + number * 10
    k = (tl.program_id(0) - tl.load(records + number)) * POSITIONS + tl.arange(0, POSITIONS)
    live, at, rows, has_sources = (
        k < tl.load(span + 6),
        tl.load(span + 7) + k,
        tl.load(span + 9),
        spread(tl.load(span + 1), k) != 0,
    )
    ids = tl.load(pointer(tl.load(span), tl.int64) + k, live, other=0)
    sources = tl.where(
        has_sources, tl.load(pointer(tl.load(span + 1), tl.int64) + k, live & has_sources, other=0), k
    )
    valid = (ids >= 0) & (ids < rows) & (sources >= 0) & (sources < tl.load(span + 5))
    require(valid | (ids == _SKIPPED) | ~live, "update_rows: an id is out of range for its table")
    tl.store(keys + at, (tl.load(span + 8) + tl.where(valid, ids, rows)).to(keys.dtype.element_ty), live)
    tl.store(addresses + at, tl.load(span + 3) + sources * tl.load(span + 4), live)
    if scales is not None:
        weights = tl.load(pointer(tl.load(span + 2), WEIGHT) + k, live, other=0)
        tl.store(scales + at, weights.to(scales.dtype.element_ty), live)


@triton.jit(do_not_specialize=["first", "count", "size", "stride"])
def update_tables_kernel(
    records: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    addresses: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    skip: tl.tensor,
    UPDATE: tl.constexpr,
    X: tl.constexpr,
    ACC: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """At `first` are each table's first program, then that for its pieces, then `size` words for each.

    With no UPDATE, it sums the pieces.
    """
    starts = records + first + (count if UPDATE is None else 0)
    number = record_holding(starts, count, tl.program_id(0))
    table = records + first + 2 * count + number * size
    width, begin, end = tl.load(table + 2), tl.load(table + 3), tl.load(table + 4)
    slot = (tl.program_id(0) - tl.load(starts + number)) * ROWS + tl.arange(0, ROWS)[:, None]
    column, acc = tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS, COLUMNS), ACC)
    if UPDATE is None:
        start = (tl.cdiv(begin, PIECE) + slot) * PIECE
        key, stop = tl.load(keys + start, start + PIECE <= end, other=-1), start + PIECE
        is_first = tl.load(keys + stop - 1, stop <= end, other=-2) == key
    else:
        start, stop = begin + slot, end + slot * 0
        key = tl.load(keys + start, start < end, other=-1)
        is_first = (start < end) & (
            tl.load(keys + start - 1, (start > begin) & (start < end), other=-1) != key
        )
    row = key.to(tl.int64) - tl.load(table)
    is_first &= row < tl.load(table + 1)
    if skip is not None:
        is_first &= spread(tl.load(skip), row) == 0
    k, live = start, is_first
    while tl.max(live.to(tl.int32)) > 0:
        is_term = live
        if UPDATE is not None:
            is_piece = (
                tl.load(keys + k + PIECE - 1, live & (k % PIECE == 0) & (k + PIECE <= end), other=-2) == key
            )
            acc += tl.load(partials + k // PIECE * stride + column, is_piece & (column < width), other=0)
            is_term &= ~is_piece
        at = tl.load(order + k, is_term, other=0)
        x = pointer(tl.load(addresses + at, is_term, other=0), X)
        term = tl.load(x + column, is_term & (column < width), other=0).to(ACC)
        if scales is not None:
            term *= tl.load(scales + at, is_term, other=0)
        acc += term
        k += tl.where(is_term, 1, PIECE)
        live &= tl.load(keys + k, live & (k < stop), other=-2) == key
    if UPDATE is None:
        tl.store(partials + start // PIECE * stride + column, acc, is_first & (column < width))
    else:
        UPDATE(acc, row, column, is_first & (column < width), width, table)


@functools.cache
def _update(
    rule: Rule, tables: tuple[tuple[torch.dtype, bool], ...], loaded: tuple[bool, ...], stochastic: bool
) -> Any:
    """For tables of these dtypes, which may vary in a row. A `loaded` scalar is given by its address."""
    program, body, stores = program_of(rule, len(tables), len(loaded)), list[str](), list[str]()
    for i, is_loaded in enumerate(loaded):
        word = f"tl.load(record + {_FIRST_TABLE + len(tables) + i})"
        value = (
            f"tl.load(pointer({word}, tl.float64))" if is_loaded else f"{word}.to(tl.float64, bitcast=True)"
        )
        body.append(f"s{i} = {value}.to(acc.dtype)")
    for i, ((dtype, varies), result) in enumerate(zip(tables, program.terms, strict=True)):
        kind, mask = f"tl.{name_of(dtype)}", "mask" if varies else "mask & (column == 0)"
        place = "row * width + column" if varies else "row + column * 0"
        body.append(f"at{i} = pointer(tl.load(record + {_FIRST_TABLE + i}), {kind}) + {place}")
        # The one lane that will store a row's number loads it, so no other can read it after the store.
        value = f"tl.load(at{i}, {mask}, other=0).to(acc.dtype)"
        body.append(f"x{i} = {value if varies else f'tl.sum({value}, 1, keep_dims=True)'}")
        if stochastic and i == 0:
            result = (
                f"round_stochastically({result}, tl.load(record + 5), {place}, {dtype == torch.bfloat16})"
            )
        stores.append(f"tl.store(at{i}, {result}.to({kind}), {mask})")
    body += [*steps_source(program), *stores]
    name = f"update_{hashlib.sha256(repr(body).encode()).hexdigest()[:16]}"
    helpers = {"pointer": pointer, "round_stochastically": round_stochastically}
    return jit_from_source(name, "acc, row, column, mask, width, record", body, **helpers)


def _starts(lengths: Sequence[int], share: int) -> list[int]:
    """The first program of each, and then their number."""
    return list(itertools.accumulate((-(-length // share) for length in lengths), initial=0))


def _words_of(scalars: Sequence[Any]) -> list[int]:
    words = struct.unpack(
        f"{len(scalars)}q",
        struct.pack(f"{len(scalars)}d", *(0 if isinstance(x, Tensor) else x for x in scalars)),
    )
    return [x.data_ptr() if isinstance(x, Tensor) else word for x, word in zip(scalars, words, strict=True)]


def _update_alike(rule: Rule, updates: SpanUpdates, chosen: Sequence[int]) -> None:
    """Their terms have the same dtypes."""
    (all_spans, tables, scalars, skip, seeds), stride = updates, updates.stride
    _, _, weights, x = all_spans[chosen[0]][0].whole
    acc, device, by_columns = (
        accumulation_dtype(x.dtype, tables[0].dtype),
        x.device,
        dict[int, list[list[int]]](),
    )
    span_records, key, total = list[Any](), 0, 0
    for i in chosen:
        own, begin = tables[i * stride : (i + 1) * stride], total
        rows, width = own[0].shape
        for span in all_spans[i]:
            span_records.append(
                (*span[:4], span.x_stride * x.itemsize, span.x_rows, span.nnz, total, key, rows)
            )
            total += span.nnz
        record = [key, rows, width, begin, total, seeds[i] if seeds else 0, *map(Tensor.data_ptr, own)]
        by_columns.setdefault(max(1 << (width - 1).bit_length(), _NARROWEST), []).append(
            record + _words_of(scalars[i])
        )
        key += rows + 1

    *starts, programs = _starts([record[6] for record in span_records], POSITIONS)
    words, launches = array.array("q", itertools.chain(starts, *span_records)), []
    for columns, records in by_columns.items():
        tile = max(_TILE_ELEMENTS // columns, 1)
        *for_rows, row_programs = _starts([record[4] - record[3] for record in records], tile)
        *for_pieces, piece_programs = _starts([(record[4] - record[3]) // _PIECE for record in records], tile)
        launches.append(
            ((len(words), len(records), len(records[0])), tile, columns, piece_programs, row_programs)
        )
        words.extend(itertools.chain(for_rows, for_pieces, *records))
    held = [*tables, *(span.whole for i in chosen for span in all_spans[i]), *map(tuple, scalars)]
    listed = on_device(words, device, held)

    keys, addresses = x.new_empty(total, dtype=index_dtype(key)), x.new_empty(total, dtype=torch.int64)
    scales = None if weights is None else x.new_empty(total, dtype=acc)
    constants = {
        "WEIGHT": None if weights is None else getattr(tl, name_of(weights.dtype)),
        "POSITIONS": POSITIONS,
    }
    launch(
        list_terms_kernel,
        device,
        programs,
        listed,
        len(starts),
        keys,
        addresses,
        scales,
        **constants,
        **ASSERTING,
    )

    partials = x.new_empty((total // _PIECE + 1, max(by_columns)), dtype=acc)
    shared = *sort_keys(keys, key), addresses, scales, partials, partials.size(1), skip
    kinds = tuple((t.dtype, t.dim() == 2) for t in tables[:stride])
    update = _update(rule, kinds, tuple(isinstance(x, Tensor) for x in scalars[0]), bool(seeds))
    for place, tile, columns, *counts in launches:
        for count, then in zip(counts, (None, update), strict=True):
            constants = {"X": getattr(tl, name_of(x.dtype)), "ACC": ACCUMULATORS[acc], "PIECE": _PIECE}
            launch(
                update_tables_kernel,
                device,
                count,
                listed,
                *place,
                *shared,
                UPDATE=then,
                ROWS=tile,
                COLUMNS=columns,
                **constants,
            )


def update_tables(rule: Rule, updates: SpanUpdates, chosen: Sequence[int]) -> None:
    """Of these updates, whose rows have at most WIDEST columns. Scalars that are tensors are float64."""
    kinds: dict[Any, list[int]] = {}
    for i in chosen:
        _, _, weights, x = updates.spans[i][0].whole
        if updates.spans[i][0].width and any(span.nnz for span in updates.spans[i]):
            kinds.setdefault((x.dtype, None if weights is None else weights.dtype), []).append(i)
    for alike in kinds.values():
        _update_alike(rule, updates, alike)
