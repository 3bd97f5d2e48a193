"""update_rows in Triton: the kernel of segment_reduce, with the update as its epilogue."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype, index_dtype
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.ir.updates import Rule, Update, needs_whole_rows, program_of
from sparse_dispatch.lowering.kernels.axis import Axis, Grouping
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids
from sparse_dispatch.lowering.kernels.indices import find_runs, sort_keys
from sparse_dispatch.lowering.kernels.spans import WIDEST, Span, SpanUpdates
from sparse_dispatch.lowering.kernels.triton.launch import cdiv
from sparse_dispatch.lowering.kernels.triton.pointwise import (
    address_in,
    jit_from_body,
    steps_source,
    vectors_in,
)
from sparse_dispatch.lowering.kernels.triton.segment_reduce import Rows, Tile, sum_segments, way_for
from sparse_dispatch.lowering.kernels.triton.update_dense import (
    decoded,
    encoded,
    prepare_update,
    round_stochastically,
)
from sparse_dispatch.lowering.kernels.triton.update_tables import update_tables

# A rule that takes means over a row has all of it in one tile. Wider ones would spill, so they are cut.
_WIDEST_TILE, _CUT = 2048, 512


def _means_in(program: Program) -> list[int]:
    return [n for n, step in enumerate(program.steps.values()) if step.operation == "row_mean"]


@functools.cache
def _epilogue(
    rule: Rule,
    vectors: tuple[int, ...],
    loaded: tuple[bool, ...],
    grouped: bool,
    stochastic: bool,
    may_skip: bool,
    cuts: int = 0,
    stage: int | None = None,
) -> Any:
    """It writes the tables. Its operands are the runs' offsets and the sorted ids, the scalars that are
    `loaded`, and what says whether to skip.

    After the tables' strides come the scalars, the seed and the number of rows.

    With `cuts` tiles to a row, the last operand holds notes: each tile's share of each mean, and of each
    table that has one number for the row. Launches before the last only note the mean at the step `stage`.
    """

    def number(i: int) -> str:
        at = len(vectors) + 2 * i
        return f"decoded(strides[{at}], strides[{at + 1}])"

    scalars, operands = len(loaded), (f"tl.load(operands[{i}])" for i in itertools.count(2 * grouped))
    program = program_of(rule, len(vectors), scalars)
    noted = [f"t{n}" for n in _means_in(program)] + [
        f"x{i}" for i, vector in enumerate(vectors) if not vector
    ]

    def notes(name: str) -> str:
        last = 2 * grouped + sum(loaded) + may_skip
        return f"operands[{last}] + (slot * {len(noted)} + {noted.index(name)}) * {cuts}"

    def note(name: str) -> str:
        return f"tl.store({notes(name)} + column // {_CUT}, {name}, mask & (column % {_CUT} == 0))"

    def total(name: str) -> str:
        return f"{name} = tl.sum(tl.load({notes(name)} + cut, has_cut, other=0), 1, keep_dims=True)"

    body = ["slot = row"]
    body += [f"s{i} = {next(operands) if loaded[i] else number(i)}.to(acc.dtype)" for i in range(scalars)]
    if may_skip:
        body.append(f"mask = mask & ({next(operands)} + row * 0 == 0)")
    if grouped:
        body += [
            "start = tl.load(operands[0] + row)",
            "has_terms = start < tl.load(operands[0] + row + 1)",
            "row = tl.load(operands[1] + start, has_terms, other=0).to(tl.int64)",
            f"mask = mask & has_terms & (row < {number(scalars + 1)}.to(tl.int64))",
        ]
    body.append("first = mask & (column == 0)")
    if cuts:
        body += [
            f"cut = tl.arange(0, {triton.next_power_of_2(cuts)})[None, :]",
            f"has_cut = (cut < {cuts}) & (tl.max(mask.to(tl.int32), 1, keep_dims=True) > 0)",
        ]
    places = [(address_in("outputs", i, v), "mask" if v else "first") for i, v in enumerate(vectors)]
    for i, ((address, mask), vector) in enumerate(zip(places, vectors, strict=True)):
        # The one lane that will store a row's number loads it, so no other can read it after the store.
        value = f"tl.load({address}, {mask}, other=0).to(acc.dtype)"
        if vector or not cuts:
            body.append(f"x{i} = {value if vector else f'tl.sum({value}, 1, keep_dims=True)'}")
        elif stage == _means_in(program)[0]:
            body += [
                f"x{i} = {value}",
                note(f"x{i}"),
                f"x{i} = tl.load({address}, mask, other=0).to(acc.dtype)",
            ]
        else:
            body.append(total(f"x{i}"))
    for n, line in enumerate(steps_source(program)):
        if n == stage:
            return jit_from_body([*body, line, note(f"t{n}")], decoded=decoded)
        body.append(total(f"t{n}") if cuts and f"t{n}" in noted else line)
    for i, ((address, mask), result) in enumerate(zip(places, program.terms, strict=True)):
        dtype = f"outputs[{i}].dtype.element_ty"
        if stochastic and i == 0:
            seed = f"{number(scalars)}.to(tl.int64)"
            result = f"round_stochastically({result}, {seed}, row * width + column, {dtype} == tl.bfloat16)"
        body.append(f"tl.store({address}, {result}.to({dtype}), {mask})")
    return jit_from_body(body, round_stochastically=round_stochastically, decoded=decoded)


def _checked(update: Update) -> tuple[Tensor | None, Axis]:
    (ids, sources, _, x), rows = update.terms, len(update.tables[0])
    if ids is not None:
        ids = asserted_ids(ids, rows, index_dtype(rows), "update_rows: an id", "terms")
    if sources is not None:
        sources = asserted_ids(sources, len(x), index_dtype(len(x)), "update_rows: a source")
    return ids, Axis(sources, len(x), update.terms.nnz, x.device)


def _runs(ids: Tensor, rows: int) -> tuple[Axis, tuple[Tensor, ...]]:
    """One group for each distinct id, and then empty ones, as the host does not know how many there are."""
    ordered, order = sort_keys(ids, rows + 1)
    most = min(len(ids), rows + 1)
    offsets = find_runs(ordered)[0][: most + 1]
    groups = Axis(offsets, most, len(ids), ids.device, compressed=True)
    groups.grouping = Grouping(offsets, order)
    return groups, (offsets, ordered)


def _suits_a_batch(update: Update) -> bool:
    are_doubles = all(x.dtype == torch.float64 for x in update.scalars if isinstance(x, Tensor))
    are_contiguous = all(t.is_contiguous() for t in update.tables)
    return (
        update.terms.ids is not None and update.terms.x.size(1) <= WIDEST and are_doubles and are_contiguous
    )


def update_spans(rule: Rule, updates: SpanUpdates) -> None:
    chosen = [i for i, spans in enumerate(updates.spans) if spans[0].width <= WIDEST]
    update_tables(rule, updates, chosen)
    for i, (span, *_) in enumerate(updates.spans):
        if span.width > WIDEST and span.nnz:
            update_rows(
                rule, [updates.update(i)], accumulation_dtype(span.whole.x.dtype, updates.tables[0].dtype)
            )


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    if all(u.terms.ids is None and all(t.is_contiguous() for t in (u.terms.x, *u.tables)) for u in updates):
        tensors = [t for update in updates for t in (update.terms.x, *update.tables)]
        return prepare_update(rule, updates, acc)(tensors, [u.scalars for u in updates], updates[0].skip)
    if len(updates) > 1 and all(map(_suits_a_batch, updates)):
        spans, listed = [[Span.of(u.terms)] for u in updates], [t for u in updates for t in u.tables]
        seeds = [u.seed for u in updates if u.seed is not None]
        batch = SpanUpdates(spans, listed, [u.scalars for u in updates], updates[0].skip, seeds)
        return update_tables(rule, batch, range(len(updates)))
    for (terms, tables, scalars, seed, skip), (ids, col) in zip(
        updates, list(map(_checked, updates)), strict=True
    ):
        rows = len(tables[0])
        row, runs = (Axis(None, rows, rows, col.device), ()) if ids is None else _runs(ids, rows)
        loaded = tuple(isinstance(x, Tensor) for x in scalars)
        numbers = encoded([*(0 if isinstance(x, Tensor) else x for x in scalars), seed or 0, rows])
        runs += tuple(x for x in (*scalars, skip) if isinstance(x, Tensor))
        segments, (_, _, weights, x) = Rows.of(row, col), terms
        program, width, vectors = program_of(rule, len(tables), len(scalars)), x.size(1), vectors_in(tables)
        strides = (*(t.stride(0) for t in tables), *numbers)
        cuts, stages = 0, []
        if not needs_whole_rows(program):
            tile = way_for(segments, weights, x, acc)
        elif width <= _WIDEST_TILE:
            tile = Tile.of(triton.next_power_of_2(width), 1)
        else:
            tile, cuts, stages = Tile.of(_CUT, 1), cdiv(width, _CUT), _means_in(program)
            runs = (*runs, x.new_empty((row.size, len(stages) + vectors.count(0), cuts), dtype=acc))
        form = rule, vectors, loaded, ids is not None, seed is not None, skip is not None, cuts
        for stage in (*stages, None):
            epilogue = _epilogue(*form, stage)
            sum_segments(segments, weights, x, acc, tile, epilogue, runs, strides, tuple(tables))
