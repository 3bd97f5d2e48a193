"""A grouping from a memo if one fits, and else from a radix sort; see Note [The device decides].

CUB's sort cannot be called off from the device, so this one is our own. Each of its kernels does nothing once
`found` is set.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.groupings import Memo
from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, last_not_above, positions

_DIGIT_BITS, _TILE, _MOST_PROGRAMS = 5, 64, 512


@triton.jit(do_not_specialize=["nnz"], do_not_specialize_on_alignment=["differs"])
def compare_ids_kernel(
    ids: tl.tensor, kept: tl.tensor, nnz: tl.tensor, differs: tl.tensor, POSITIONS: tl.constexpr
) -> None:
    k = positions(POSITIONS)
    unequal = tl.load(ids + k, k < nnz, other=0) != tl.load(kept + k, k < nnz, other=0)
    if tl.max(unequal.to(tl.int32)) != 0:
        tl.store(differs, 1)


@triton.jit(do_not_specialize=["size", "nnz"], do_not_specialize_on_alignment=["differs"])
def restore_grouping_kernel(
    differs: tl.tensor,
    found: tl.tensor,
    kept_offsets: tl.tensor,
    kept_order: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    size: tl.tensor,
    nnz: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    if tl.load(differs) == 0:
        k = positions(POSITIONS)
        tl.store(offsets + k, tl.load(kept_offsets + k, k <= size), k <= size)
        tl.store(order + k, tl.load(kept_order + k, k < nnz), k < nnz)
        if tl.program_id(0) == 0:
            tl.store(found, 1)


@triton.jit
def _digit_matrix(keys: tl.tensor, live: tl.tensor, shift: tl.tensor, DIGITS: tl.constexpr) -> tl.tensor:
    """Keys x digits, with a 1 for the digit that each has."""
    digits = tl.where(live, (keys >> shift) & (DIGITS - 1), -1)
    return (digits[:, None] == tl.arange(0, DIGITS)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["nnz", "share", "shift"])
def count_digits_kernel(
    found: tl.tensor,
    keys: tl.tensor,
    nnz: tl.tensor,
    share: tl.tensor,
    shift: tl.tensor,
    counts: tl.tensor,
    DIGITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.load(found) == 0:
        start = tl.program_id(0).to(tl.int64) * share
        end, seen = tl.minimum(start + share, nnz), tl.zeros((TILE, DIGITS), tl.int32)
        while start < end:
            k = start + tl.arange(0, TILE)
            seen += _digit_matrix(tl.load(keys + k, k < end, other=0), k < end, shift, DIGITS)
            start += TILE
        tl.store(counts + tl.program_id(0) * DIGITS + tl.arange(0, DIGITS), tl.sum(seen, 0))


@triton.jit(do_not_specialize=["nnz", "share", "shift"])
def place_digits_kernel(
    found: tl.tensor,
    keys: tl.tensor,
    nnz: tl.tensor,
    share: tl.tensor,
    shift: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    new_keys: tl.tensor,
    new_order: tl.tensor,
    DIGITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.load(found) == 0:
        totals = tl.zeros((DIGITS,), new_order.dtype.element_ty)
        cursors = tl.zeros((DIGITS,), new_order.dtype.element_ty)
        first = 0
        while first < tl.num_programs(0):
            program = first + tl.arange(0, DIGITS)[:, None]
            at = counts + program * DIGITS + tl.arange(0, DIGITS)[None, :]
            theirs = tl.load(at, program < tl.num_programs(0), other=0)
            totals += tl.sum(theirs, 0)
            cursors += tl.sum(tl.where(program < tl.program_id(0), theirs, 0), 0)
            first += DIGITS
        cursors += tl.cumsum(totals, 0) - totals
        start = tl.program_id(0).to(tl.int64) * share
        end = tl.minimum(start + share, nnz)
        while start < end:
            k = start + tl.arange(0, TILE)
            key = tl.load(keys + k, k < end, other=0)
            has = _digit_matrix(key, k < end, shift, DIGITS)
            place = tl.sum(has * (cursors[None, :] + tl.cumsum(has, 0) - 1), 1)
            entry = k if order is None else tl.load(order + k, k < end)
            tl.store(new_keys + place, key, k < end)
            tl.store(new_order + place, entry.to(new_order.dtype.element_ty), k < end)
            cursors += tl.sum(has, 0)
            start += TILE


@triton.jit(do_not_specialize=["nnz", "size"])
def compress_ids_kernel(
    found: tl.tensor,
    ids: tl.tensor,
    nnz: tl.tensor,
    size: tl.tensor,
    offsets: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    if tl.load(found) == 0:
        row = positions(POSITIONS)
        last = last_not_above(ids, nnz, row - 1)
        before = tl.where(tl.load(ids + last) < row, last + 1, 0)
        tl.store(offsets + row, before.to(offsets.dtype.element_ty), row <= size)


def _sort_unless(found: Tensor, ids: Tensor, size: int, offsets: Tensor, order: Tensor) -> None:
    nnz, device, digits = len(ids), ids.device, 1 << _DIGIT_BITS
    share = triton.cdiv(nnz, _MOST_PROGRAMS * _TILE) * _TILE
    programs, passes = triton.cdiv(nnz, share), triton.cdiv(max(size - 1, 1).bit_length(), _DIGIT_BITS)
    counts, constants = order.new_empty(programs * digits), {"DIGITS": digits, "TILE": _TILE}
    buffers = (torch.empty_like(ids), order), (torch.empty_like(ids), torch.empty_like(order))
    keys, entries = ids, None
    for done in range(passes):
        shared, new = (found, keys, nnz, share, done * _DIGIT_BITS, counts), buffers[(passes - 1 - done) % 2]
        launch(count_digits_kernel, device, programs, *shared, **constants)
        launch(place_digits_kernel, device, programs, *shared, entries, *new, **constants)
        keys, entries = new
    programs = triton.cdiv(size + 1, POSITIONS)
    launch(compress_ids_kernel, device, programs, found, keys, nnz, size, offsets, POSITIONS=POSITIONS)


def regroup(ids: Tensor, size: int, guesses: Sequence[Memo]) -> tuple[Tensor, Tensor]:
    nnz, device = len(ids), ids.device
    offsets, order = torch.empty_like(guesses[0].offsets), torch.empty_like(guesses[0].order)
    found, *flags = ids.new_zeros(1 + len(guesses), dtype=torch.int32)
    for memo, differs in zip(guesses, flags, strict=True):
        programs = triton.cdiv(nnz, POSITIONS)
        launch(compare_ids_kernel, device, programs, ids, memo.ids, nnz, differs, POSITIONS=POSITIONS)
        launch(
            restore_grouping_kernel,
            device,
            triton.cdiv(max(nnz, size + 1), POSITIONS),
            *(differs, found, memo.offsets, memo.order, offsets, order, size, nnz),
            POSITIONS=POSITIONS,
        )
    _sort_unless(found, ids, size, offsets, order)
    return offsets, order
