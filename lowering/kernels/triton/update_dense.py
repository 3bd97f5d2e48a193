"""update_rows for dense gradients and contiguous tables, with many tables in one launch.

The tables' addresses are arguments of the launch, as in torch's foreach kernels: a list on the device would
need a copy from the host. The tables lie end to end in one range of positions, each from the start of a
program's share, and a program finds its own by a binary search that is written out as branches.
"""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.updates import (
    PreparedUpdate,
    Rule,
    Scalar,
    Update,
    needs_whole_rows,
    program_of,
)
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, launch
from sparse_dispatch.lowering.kernels.triton.pointwise import indented, jit_from_source, steps_source

_MOST_ARGUMENTS = 500  # of 8 bytes; a launch takes 4 KiB
_TILE_ELEMENTS, _SHARE = 512, 8192
_NARROW, _WIDE = 16, 128  # the columns of a tile, where rows count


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


def _encoded_count(count: int) -> int:
    """Triton compiles anew for an integer that is small, or a multiple of 16."""
    return 1 << 62 | count << 1 | 1


@triton.jit
def _decoded_count(code: tl.tensor) -> tl.tensor:
    return (tl.full((), code, tl.int64) >> 1) - (1 << 61)


def encoded(numbers: Sequence[float]) -> list[int]:
    """Each as two arguments of a launch. Triton would round a float to float32."""
    halves = struct.unpack(f"<{2 * len(numbers)}I", struct.pack(f"<{len(numbers)}d", *numbers))
    return list(map(_encoded_count, halves))


@triton.jit
def decoded(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (_decoded_count(high) << 32 | _decoded_count(low)).to(tl.float64, bitcast=True)


class _Form(NamedTuple):
    rule: Rule
    varies_in_row: tuple[bool, ...]
    scalars: int
    columns: int  # 0 if rows do not count, and the tables are vectors

    @property
    def share(self) -> int:
        """The rows or elements of one program."""
        return _TILE_ELEMENTS // self.columns if self.columns else _SHARE


def _search(each: Sequence[str], low: int, high: int) -> list[str]:
    if high - low == 1:
        begin = f"each_end[{low - 1}]" if low else f"tl.full((), {_encoded_count(0)}, tl.int64)"
        return [f"begin = {begin}", *(f"{name} = each_{name}[{low}]" for name in each)]
    middle = (low + high) // 2
    before, after = indented(_search(each, low, middle)), indented(_search(each, middle, high))
    return [f"if position < _decoded_count(each_end[{middle - 1}]):", *before, "else:", *after]


def _update(form: _Form, steps: Sequence[str], mask: str, stochastic: bool) -> tuple[list[str], list[str]]:
    """Of the elements `k`: the loads and `steps`, and then the stores."""
    loads, stores = [f"acc = tl.load(gradient + k, {mask}).to(ACC)"], []
    results = program_of(form.rule, len(form.varies_in_row), form.scalars).terms
    for i, (varies, result) in enumerate(zip(form.varies_in_row, results, strict=True)):
        dtype = f"table{i}.dtype.element_ty"
        if stochastic and i == 0:
            result = f"round_stochastically({result}, _decoded_count(seed), k, {dtype} == tl.bfloat16)"
        if varies:
            loads.append(f"x{i} = tl.load(table{i} + k, {mask}).to(ACC)")
            stores.append(f"tl.store(table{i} + k, {result}.to({dtype}), {mask})")
        else:
            stores.append(
                f"tl.store(table{i} + row + column * 0, {result}.to({dtype}), mask & (column == 0))"
            )
    return [*loads, *steps], stores


def _loop(length: str, step: int, body: Sequence[str]) -> list[str]:
    return [
        "done = tl.full((), 0, tl.int64)",
        f"while done < {length}:",
        *indented([*body, f"done += {step}"]),
    ]


def _by_element(form: _Form, stochastic: bool) -> list[str]:
    steps = steps_source(program_of(form.rule, len(form.varies_in_row), form.scalars))
    # Only without a mask are the accesses sure to be vectors.
    whole, last = (
        itertools.chain(*_update(form, steps, mask, stochastic)) for mask in ("None", "k < start + left")
    )
    tile = [f"k = start + done + tl.arange(0, {_TILE_ELEMENTS})", f"if done + {_TILE_ELEMENTS} <= left:"]
    return _loop("left", _TILE_ELEMENTS, [*tile, *indented([*whole]), "else:", *indented([*last])])


def _by_row(form: _Form, stochastic: bool) -> list[str]:
    """A mean takes a pass of its own over the rows."""
    program, steps = program_of(form.rule, len(form.varies_in_row), form.scalars), list[str]()
    tile = [f"column = done + tl.arange(0, {form.columns})[None, :]"]
    tile += ["mask, k = live & (column < width), row * width + column"]
    body = ["width = _decoded_count(width)", f"row = start + tl.arange(0, {form.share})[:, None]"]
    body += ["live = row < start + left"]
    for i, varies in enumerate(form.varies_in_row):
        body += [] if varies else [f"x{i} = tl.load(table{i} + row, live, other=0).to(ACC)"]
    for i, ((operation, arguments), line) in enumerate(
        zip(program.steps.values(), steps_source(program), strict=True)
    ):
        if operation != "row_mean":
            steps.append(line)
            continue
        add = f"total{i} += tl.where(mask, {arguments[0]}, 0.0)"
        body += [f"total{i} = tl.zeros(({form.share}, {form.columns}), ACC)"]
        body += _loop("width", form.columns, [*tile, *_update(form, steps, "mask", False)[0], add])
        body += [f"t{i} = tl.sum(total{i}, 1, keep_dims=True) / width.to(ACC)"]
    body.append("tl.debug_barrier()")  # another warp may write what this one has read so far
    return body + _loop(
        "width", form.columns, [*tile, *itertools.chain(*_update(form, steps, "mask", stochastic))]
    )


@functools.cache
def _kernel(form: _Form, each: tuple[str, ...], shared: tuple[str, ...], slots: int) -> Any:
    """It takes a tuple for each name in `each`, with an item for each table, and then one of the `shared`."""
    names = {*each, *shared}
    body = [f"position = tl.program_id(0).to(tl.int64) * {form.share}", *_search(each, 0, slots)]
    body += [f"{name} = shared[{i}]" for i, name in enumerate(shared)]
    body += [f"start = position - tl.cdiv(_decoded_count(begin), {form.share}) * {form.share}"]
    body += [f"left = tl.minimum(_decoded_count(end) - position, {form.share})"]
    if "skip" in names:
        body.append("left = tl.where(tl.load(skip) == 0, left, 0)")
    for i in range(form.scalars):
        value = f"tl.load(scalar{i})" if f"scalar{i}" in names else f"decoded(low{i}, high{i})"
        body.append(f"s{i} = {value}.to(ACC)")
    body += (_by_row if form.columns else _by_element)(form, "seed" in names)
    parameters = ", ".join([*(f"each_{name}" for name in each), "shared", "ACC: tl.constexpr"])
    helpers = {
        "round_stochastically": round_stochastically,
        "decoded": decoded,
        "_decoded_count": _decoded_count,
    }
    return jit_from_source("update_dense_kernel", parameters, body, **helpers)


def _scalar_arguments(scalars: Sequence[Sequence[Scalar]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that differ between the tables, and those that they share."""
    each, shared = dict[str, Any](), dict[str, Any]()
    for i, values in enumerate(zip(*scalars, strict=True)):
        if isinstance(first := values[0], Tensor):
            if all(x is first for x in values):
                shared[f"scalar{i}"] = first
            else:
                each[f"scalar{i}"] = values
        elif values.count(first) == len(values):
            shared[f"low{i}"], shared[f"high{i}"] = encoded([first])
        else:
            halves = encoded(values)
            each[f"low{i}"], each[f"high{i}"] = halves[::2], halves[1::2]
    return each, shared


def _launch(
    form: _Form, lengths: Sequence[int], each: dict[str, Any], shared: dict[str, Any], acc: Any
) -> None:
    most = (_MOST_ARGUMENTS - len(shared)) // (len(each) + 1)
    # Few sizes of tuples, as each is a kernel. The last table fills the spare slots, which no program finds.
    slots = min(max(triton.next_power_of_2(len(lengths)), 2), most)
    kernel = _kernel(form, ("end", *each), tuple(shared), slots)
    for first in range(0, len(lengths), slots):
        ends, programs = [], 0
        for length in lengths[first : first + slots]:
            ends.append(_encoded_count(programs * form.share + length))
            programs += -(-length // form.share)
        lists = [ends, *(values[first : first + slots] for values in each.values())]
        tuples = [(*values, *[values[-1]] * (slots - len(values))) for values in lists]
        launch(
            kernel,
            each["gradient"][0].device,
            programs,
            *tuples,
            tuple(shared.values()),
            ACC=ACCUMULATORS[acc],
        )


def prepare_update(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> PreparedUpdate:
    varies_in_row, scalar_count = tuple(t.dim() == 2 for t in updates[0].tables), len(updates[0].scalars)
    by_row = not all(varies_in_row) or needs_whole_rows(program_of(rule, len(varies_in_row), scalar_count))
    names = ["gradient", *(f"table{i}" for i in range(len(varies_in_row)))]
    shapes = [update.tables[0].shape for update in updates]
    seeds = [_encoded_count(update.seed) for update in updates if update.seed is not None]
    members: dict[_Form, list[int]] = {}
    for i, (_, width) in enumerate(shapes):
        columns = 0 if not by_row else _NARROW if width < _WIDE // 2 else _WIDE
        members.setdefault(_Form(rule, varies_in_row, scalar_count, columns), []).append(i)

    def call(tensors: Sequence[Tensor], scalars: Sequence[Sequence[Scalar]], skip: Tensor | None) -> None:
        for form, chosen in members.items():
            each, shared = _scalar_arguments([scalars[i] for i in chosen])
            each |= {name: [tensors[i * len(names) + at] for i in chosen] for at, name in enumerate(names)}
            if by_row:
                each["width"] = [_encoded_count(shapes[i][1]) for i in chosen]
            if seeds:
                each["seed"] = [seeds[i] for i in chosen]
            if skip is not None:
                shared["skip"] = skip
            _launch(form, [shapes[i][0] if by_row else shapes[i].numel() for i in chosen], each, shared, acc)

    return call
