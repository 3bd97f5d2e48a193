"""The generated kernels against plain tensor code in float64."""

import math

import pytest
import torch

from sparse_dispatch.lowering.dtypes import accumulation_dtype, name_of
from sparse_dispatch.lowering.kernels.select import on_cpu_use
from sparse_dispatch.lowering.primitives.edge_tiles import OPERATOR
from support import close, every_float, message_of

pytestmark = pytest.mark.filterwarnings("error:.*cannot build")

ROWS, COLUMNS = 40, 7
LAYER = (
    "t0 = product(x0[e], x1[0]); t1 = add(t0, x2[j]); t2 = add(t1, x3[0]); t3 = tanh(t2); "
    "t4 = sum_groups(t3, {group}.0); t5 = repeat(t4, {group}.0); t6 = mul(t5, t3); t7 = product(t6, x4[0]); "
    "t8 = add(1.0, -0.0); return sum_i(t7), max_j(t3), each(t4), outer(x0[e], t6), sum_all(t7), sum_i(t8)"
)


def layer(i, j, group, e, first, table, bias, second):
    h = (e @ first + table[j] + bias).tanh()
    sums = h.unflatten(1, (-1, group)).sum(2)
    out = (gated := sums.repeat_interleave(group, 1) * h) @ second
    greatest = torch.full_like(table, -math.inf).scatter_reduce(0, j[:, None].expand_as(h), h, "amax")
    totals = out.new_zeros(ROWS, out.size(1)).index_add(0, i, out)
    return totals, greatest, sums, e.T @ gated, out.sum(0, True), i.bincount(minlength=ROWS)[:, None]


def problem(nnz, inner, heads, group, last, dtype=torch.float32):
    width = heads * group
    shapes = (nnz, inner), (inner, width), (COLUMNS, width), (width,), (width, last)
    operands = [(torch.randn(shape) / shape[-1] ** 0.5).to(dtype) for shape in shapes]
    return (torch.rand(nnz) ** 4 * (ROWS - 1)).long(), torch.randint(COLUMNS - 1, (nnz,)), group, *operands


def run(device, i, j, group, *operands):
    acc, ids = accumulation_dtype(operands[0].dtype), [i.to(device), j.to(device)]
    dtypes = [name_of(operands[0].dtype if n == 2 else acc) for n in range(6)]
    operands = [x.to(device) for x in operands]
    return OPERATOR(
        LAYER.format(group=group), ids, ["ids"] * 2, [ROWS, COLUMNS], len(i), operands, acc, dtypes
    )


def check(device, i, j, group, *operands):
    expected = layer(i, j, group, *(x.double() for x in operands))
    for x, oracle in zip(run(device, i, j, group, *operands), expected, strict=True):
        close(x, oracle)


@pytest.mark.parametrize("sizes", [(16, 4, 16, 32), (5, 3, 7, 1), (1, 1, 20, 3), (70, 2, 2, 17)], ids=str)
def test_widths(target, sizes):
    for nnz in (0, 1, target.long_row):
        check(target.device, *problem(nnz, *sizes))


@every_float
def test_dtypes(target, dtype):
    check(target.device, *problem(50, 4, 2, 4, 4, dtype))


def test_the_reference():
    with on_cpu_use("reference"):
        check("cpu", *problem(100, 5, 3, 7, 2, torch.float64))


def test_what_is_not_finite_stays_in_its_own_rows_and_columns(target):
    i, j, group, e, first, table, *rest = problem(50, 5, 3, 7, 1)
    table[j[0], 3], table[-1] = -math.nan, math.nan
    check(target.device, i, j, group, e, first, table, *rest)


def test_scatters_have_the_same_bits_for_any_threads():
    arguments, threads = problem(5000, 16, 4, 16, 32), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(n) or run("cpu", *arguments) for n in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_log1p_over_the_whole_range_of_floats():
    special = torch.tensor([-1, -2, 0, math.inf, math.nan])
    x = torch.cat([torch.logspace(-44, 38, 100_001), -torch.logspace(-44, 0, 100_001), special])
    [y] = OPERATOR("t0 = log1p(x0[e]); return each(t0)", [], [], [], len(x), [x], x.dtype, ["float32"])
    torch.testing.assert_close(
        y.flatten(), x.double().log1p().float(), rtol=2.4e-7, atol=2e-45, equal_nan=True
    )


def test_bad_input():
    i, j, group, e, *rest = problem(5, 4, 2, 4, 4)
    assert "out of" in message_of(IndexError, run, "cpu", i + ROWS, j, group, e, *rest)
    assert "x0[e] needs 5 rows" in message_of(ValueError, run, "cpu", i, j, group, e[1:], *rest)
