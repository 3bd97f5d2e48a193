"""update_rows in Triton: the kernel of segment_reduce, with the update as its epilogue."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.ir.updates import Rule, Update, needs_whole_rows, program_of
from sparse_dispatch.lowering.kernels.axis import Axis, Grouping
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids
from sparse_dispatch.lowering.kernels.indices import find_runs, sort_keys
from sparse_dispatch.lowering.kernels.triton.pointwise import jit_from_body, steps_source
from sparse_dispatch.lowering.kernels.triton.segment_reduce import sum_segments


@triton.jit
def round_stochastically(
    v: tl.tensor, seed: tl.tensor, position: tl.tensor, BFLOAT: tl.constexpr
) -> tl.tensor:
    """As csrc/stochastic.h."""
    v = v.to(tl.float32)
    noise = tl.randint(seed, position).to(tl.uint32, bitcast=True)
    dropped: tl.constexpr = 16 if BFLOAT else 13
    shift = tl.where(tl.abs(v) < (0.0 if BFLOAT else 2.0**-14), 2.0**-14, 0.0)
    bits = (tl.abs(v) + shift).to(tl.uint32, bitcast=True) + (noise >> (32 - dropped))
    rounded = (bits >> dropped << dropped).to(tl.float32, bitcast=True) - shift
    return tl.where(v != v, v, tl.where(v < 0, -rounded, rounded))


def _encoded(numbers: Sequence[float]) -> list[int]:
    """Each as two arguments of a launch, as copying them to the device would make the host wait.

    Triton rounds a float to float32, and compiles anew for an integer that is small, or a multiple of 16.
    """
    halves = struct.unpack(f"<{2 * len(numbers)}I", struct.pack(f"<{len(numbers)}d", *numbers))
    return [1 << 40 | half << 1 | 1 for half in halves]


@triton.jit
def decoded(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    low, high = tl.full((), low, tl.int64), tl.full((), high, tl.int64)
    return ((high >> 1 << 32) | ((low >> 1) - (1 << 39))).to(tl.float64, bitcast=True)


@functools.cache
def _epilogue(
    rule: Rule, varies_in_row: tuple[bool, ...], scalars: int, grouped: bool, stochastic: bool
) -> Any:
    """It writes the tables. Its operands are the runs' offsets and the sorted ids.

    After the tables' strides come the scalars, the seed and the number of rows.
    """

    def number(i: int) -> str:
        at = len(varies_in_row) + 2 * i
        return f"decoded(strides[{at}], strides[{at + 1}])"

    program = program_of(rule, len(varies_in_row), scalars)
    body = []
    if grouped:
        body += [
            "start = tl.load(operands[0] + row)",
            "has_terms = start < tl.load(operands[0] + row + 1)",
            "row = tl.load(operands[1] + start, has_terms, other=0).to(tl.int64)",
            f"mask = mask & has_terms & (row < {number(scalars + 1)}.to(tl.int64))",
        ]
    body += ["first = mask & (column == 0)", *(f"s{i} = {number(i)}.to(acc.dtype)" for i in range(scalars))]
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
    for (terms, tables, scalars, seed, _), (ids, col) in zip(
        updates, list(map(_checked, updates)), strict=True
    ):
        rows = len(tables[0])
        row, runs = (Axis(None, rows, rows, col.device), ()) if ids is None else _runs(ids, rows)
        varies_in_row = tuple(t.dim() == 2 for t in tables)
        numbers = _encoded([*map(float, scalars), seed or 0, rows])
        sum_segments(
            row,
            col,
            terms.weights,
            terms.x,
            acc,
            _epilogue(rule, varies_in_row, len(scalars), ids is not None, seed is not None),
            (runs, (*(t.stride(0) for t in tables), *numbers), tuple(tables)),
            whole_rows=needs_whole_rows(program_of(rule, len(tables), len(scalars))),
        )
