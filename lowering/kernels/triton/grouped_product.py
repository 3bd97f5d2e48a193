"""grouped_product and grouped_outer in Triton. Rows go in the order of their types, without atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference import grouped_product as reference
from sparse_dispatch.lowering.kernels.triton.launch import cdiv, launch

_ROWS, _SIDE = 32, 32
_LEAST_PROGRAMS, _MOST_SHARES = 256, 32  # few types share their rows out, to fill the device


@triton.jit
def _tile(
    base: tl.tensor, rows: tl.tensor, has_row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    mask = has_row[:, None] & (columns[None, :] < WIDTH)
    return tl.load(base + rows[:, None] * WIDTH + columns[None, :], mask, other=0).to(tl.float32)


@triton.jit
def _rows_at(order: tl.tensor, k: tl.tensor, live: tl.tensor) -> tl.tensor:
    return k if order is None else tl.load(order + k, live, other=0).to(tl.int64)


@triton.jit
def grouped_product_kernel(
    types: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    nnz: tl.tensor,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    stripes: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    k = (tl.program_id(0) // stripes).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, live = tl.program_id(0) % stripes * SIDE + tl.arange(0, SIDE), k < nnz
    rows = _rows_at(order, k, live)
    own = tl.load(types + rows, live, other=-1).to(tl.int64)
    kind, result = tl.max(own), tl.zeros((ROWS, SIDE), tl.float32)
    while kind >= 0:  # most tiles have one type
        sums = tl.zeros((ROWS, SIDE), tl.float32)
        for start in range(0, INNER, SIDE):
            inner = start + tl.arange(0, SIDE)
            matrix = _tile(weights, kind * INNER + inner, inner < INNER, columns, COLUMNS)
            sums = tl.dot(_tile(x, rows, live, inner, INNER), matrix, sums, input_precision="ieee")
        result = tl.where((own == kind)[:, None], sums, result)
        kind = tl.max(tl.where(own < kind, own, -1))
    mask = live[:, None] & (columns[None, :] < COLUMNS)
    tl.store(output + rows[:, None] * COLUMNS + columns[None, :], result.to(output.dtype.element_ty), mask)


@triton.jit
def grouped_outer_kernel(
    offsets: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    SHARES: tl.constexpr,
    INNER: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    stripes: tl.constexpr = (COLUMNS + SIDE - 1) // SIDE
    bands: tl.constexpr = (INNER + SIDE - 1) // SIDE
    columns = tl.program_id(0) % stripes * SIDE + tl.arange(0, SIDE)
    inner = tl.program_id(0) // stripes % bands * SIDE + tl.arange(0, SIDE)
    slot = (tl.program_id(0) // (stripes * bands)).to(tl.int64)
    at = tl.load(offsets + slot // SHARES).to(tl.int64) + slot % SHARES * ROWS
    end, sums = tl.load(offsets + slot // SHARES + 1), tl.zeros((SIDE, SIDE), tl.float32)
    while at < end:
        k = at + tl.arange(0, ROWS)
        rows = _rows_at(order, k, k < end)
        left, right = _tile(x, rows, k < end, inner, INNER), _tile(y, rows, k < end, columns, COLUMNS)
        sums = tl.dot(tl.trans(left), right, sums, input_precision="ieee")
        at += SHARES * ROWS
    mask = (inner[:, None] < INNER) & (columns[None, :] < COLUMNS)
    tl.store(partials + (slot * INNER + inner[:, None]) * COLUMNS + columns[None, :], sums, mask)


def grouped_product(types: Axis, x: Tensor, weights: Tensor, output: Tensor) -> None:
    if x.dtype == torch.float64:  # which the passes never ask for
        return reference.grouped_product(types, x, weights, output)
    inner, columns = map(int, weights.shape[1:])
    programs = cdiv(types.nnz, _ROWS) * cdiv(columns, _SIDE)
    arguments = types.ids, types.grouping.order, x, weights.contiguous(), output, types.nnz
    launch(
        grouped_product_kernel,
        x.device,
        programs,
        *arguments,
        INNER=inner,
        COLUMNS=columns,
        ROWS=_ROWS,
        SIDE=_SIDE,
    )


def grouped_outer(types: Axis, x: Tensor, y: Tensor, output: Tensor) -> None:
    if x.dtype == torch.float64:
        return reference.grouped_outer(types, x, y, output)
    y, (count, inner, columns) = y.contiguous(), map(int, output.shape)
    programs = count * cdiv(inner, _SIDE) * cdiv(columns, _SIDE)
    shares = min(cdiv(_LEAST_PROGRAMS, max(programs, 1)), _MOST_SHARES)
    partials = x.new_empty((count, shares, inner, columns), dtype=torch.float32)
    sizes = {"SHARES": shares, "INNER": inner, "COLUMNS": columns, "ROWS": _ROWS, "SIDE": _SIDE}
    launch(grouped_outer_kernel, x.device, programs * shares, *types.grouping, x, y, partials, **sizes)
    output.copy_(partials.sum(1))
