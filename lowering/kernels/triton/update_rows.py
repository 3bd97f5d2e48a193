"""update_rows in Triton: the kernel of segment_reduce, with the update as its epilogue."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.ir.updates import Rule, Update, needs_whole_rows, program_of
from sparse_dispatch.lowering.kernels.axis import Axis, Grouping
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids
from sparse_dispatch.lowering.kernels.indices import find_runs, sort_keys
from sparse_dispatch.lowering.kernels.triton.pointwise import jit_from_body, steps_source
from sparse_dispatch.lowering.kernels.triton.segment_reduce import sum_segments
from sparse_dispatch.lowering.kernels.triton.update_dense import (
    decoded,
    encoded,
    prepare_update,
    round_stochastically,
)


@functools.cache
def _epilogue(
    rule: Rule,
    varies_in_row: tuple[bool, ...],
    loaded: tuple[bool, ...],
    grouped: bool,
    stochastic: bool,
    may_skip: bool,
) -> Any:
    """It writes the tables. Its operands are the runs' offsets and the sorted ids, the scalars that are
    `loaded`, and what says whether to skip.

    After the tables' strides come the scalars, the seed and the number of rows.
    """

    def number(i: int) -> str:
        at = len(varies_in_row) + 2 * i
        return f"decoded(strides[{at}], strides[{at + 1}])"

    scalars, operands = len(loaded), (f"tl.load(operands[{i}])" for i in itertools.count(2 * grouped))
    program = program_of(rule, len(varies_in_row), scalars)
    body = [f"s{i} = {next(operands) if loaded[i] else number(i)}.to(acc.dtype)" for i in range(scalars)]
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
    places = [
        (f"outputs[{i}] + row * strides[{i}] + column * {varies:d}", "mask" if varies else "first")
        for i, varies in enumerate(varies_in_row)
    ]
    for i, ((address, mask), varies) in enumerate(zip(places, varies_in_row, strict=True)):
        # The one lane that will store a row's number loads it, so no other can read it after the store.
        value = f"tl.load({address}, {mask}, other=0).to(acc.dtype)"
        body.append(f"x{i} = {value if varies else f'tl.sum({value}, 1, keep_dims=True)'}")
    body += steps_source(program)
    for i, ((address, mask), result) in enumerate(zip(places, program.results, strict=True)):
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


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    if all(u.terms.ids is None and all(t.is_contiguous() for t in (u.terms.x, *u.tables)) for u in updates):
        tensors = [t for update in updates for t in (update.terms.x, *update.tables)]
        return prepare_update(rule, updates, acc)(tensors, [u.scalars for u in updates], updates[0].skip)
    for (terms, tables, scalars, seed, skip), (ids, col) in zip(
        updates, list(map(_checked, updates)), strict=True
    ):
        rows = len(tables[0])
        row, runs = (Axis(None, rows, rows, col.device), ()) if ids is None else _runs(ids, rows)
        varies_in_row = tuple(t.dim() == 2 for t in tables)
        loaded = tuple(isinstance(x, Tensor) for x in scalars)
        numbers = encoded([*(0 if isinstance(x, Tensor) else x for x in scalars), seed or 0, rows])
        runs += tuple(x for x in (*scalars, skip) if isinstance(x, Tensor))
        sum_segments(
            row,
            col,
            terms.weights,
            terms.x,
            acc,
            _epilogue(rule, varies_in_row, loaded, ids is not None, seed is not None, skip is not None),
            (runs, (*(t.stride(0) for t in tables), *numbers), tuple(tables)),
            whole_rows=needs_whole_rows(program_of(rule, len(tables), len(scalars))),
        )
