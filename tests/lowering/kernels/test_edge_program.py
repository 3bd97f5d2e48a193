"""The generated kernels against the reference in float64, and the reference against plain loops."""

import math

import pytest
import torch

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir import epilogue
from sparse_dispatch.lowering.ir.edge_program import parse
from sparse_dispatch.lowering.kernels.ownership import axis_of
from sparse_dispatch.lowering.kernels.select import REFERENCE, Kernels
from sparse_dispatch.lowering.primitives import edge_program as primitive
from sparse_dispatch.lowering.primitives.edge_program import IDS, run_program, widths_of
from support import close, every_float, message_of

COLUMNS = 7
DOT = "t0 = mul(x0[i,h], x1[j,h]); t1 = sum_width(t0); t2 = add(t1, x2[e,h]); "
ATTENTION = DOT + "t3 = mul(x3[j,h], x4[e]); return peak(t2, 0.0), total(t2), weighted(t3, 1e-16)"
MIXED = (
    DOT
    + "t3 = mul(t2, x3[j,h]); t4 = mul(x3[j,h], x5[0,h]); return mean(x4[e]), min(t2, inf), max(t4, 0.0), sum(t3)"
)
MAP = DOT + "t3 = exp(t2); t4 = mul(x4[e], 2.0); return each(t4), each(t3)"


def problem(lengths, heads, key_width, width, dtype=torch.float32, device="cpu"):
    row = torch.repeat_interleave(torch.tensor(lengths))
    row, nnz = row[torch.randperm(len(row))], len(row)
    ids = row, torch.randint(COLUMNS, (nnz,))
    axes = [
        axis_of(x.to(device), n, nnz, False, "node")
        for x, n in zip(ids, (len(lengths), COLUMNS), strict=True)
    ]
    shapes = [
        (len(lengths), heads, key_width),
        (COLUMNS, heads, key_width),
        (nnz, heads),
        (COLUMNS, heads, width),
    ]
    operands = [torch.randn(shape).to(device, dtype) for shape in (*shapes, (nnz,), (heads, width))]
    operands[0] /= key_width**0.5
    return axes, heads, operands


def run(kernels, text, axes, heads, operands, dtype, then="return acc", extras=()):
    program, then = parse(text), epilogue.parse(then)
    widths = tuple(widths_of(program, heads, operands))
    shapes = program.result_shapes(program.shapes(widths))
    shapes += shapes[-1:] * (len(then.results) - 1)
    rows = axes[0].nnz if program.is_map else axes[0].size
    outputs = [operands[0].new_empty((rows, shape.columns(heads)), dtype=dtype) for shape in shapes]
    extras = [x.expand(outputs[-1].shape) for x in extras]
    kernels.edge_program(
        program, axes, heads, operands, widths, accumulation_dtype(dtype), then, extras, outputs
    )
    return outputs


def check(target, text, axes, heads, operands, *rest):
    expected = run(REFERENCE, text, axes, heads, operands, torch.float64, *rest)
    for x, oracle in zip(
        run(target.kernels, text, axes, heads, operands, operands[0].dtype, *rest), expected, strict=True
    ):
        close(x, oracle)


def test_the_reference_against_loops():
    axes, heads, operands = problem([3, 0, 5], 2, 3, 4, torch.float64)
    q, k, bias, v, w, shared = operands
    attention, mixed, mapped = (
        run(REFERENCE, p, axes, heads, operands, torch.float64) for p in (ATTENTION, MIXED, MAP)
    )
    for i in (0, 2):
        [entries] = (axes[0].ids == i).nonzero(as_tuple=True)
        j = axes[1].ids[entries]
        scores = (q[i] * k[j]).sum(2) + bias[entries]
        close(attention[0][i], scores.amax(0))
        close(attention[1][i], (scores - scores.amax(0)).exp().sum(0))
        close(attention[2][i], torch.einsum("eh,ehc,e->hc", scores.softmax(0), v[j], w[entries]).flatten())
        expected = (
            w[entries].mean(),
            scores.amin(0),
            (v[j] * shared).amax(0),
            (scores[..., None] * v[j]).sum(0),
        )
        for x, oracle in zip(mixed, expected, strict=True):
            close(x[i], oracle.flatten())
        close(mapped[1][entries], scores.exp())
    assert [x[1].unique().item() for x in (*attention, *mixed)] == [0, 0, 0, 0, math.inf, 0, 0]


@pytest.mark.parametrize("text", [ATTENTION, MIXED, MAP], ids=["attention", "mixed", "map"])
@pytest.mark.parametrize(("heads", "key_width", "width"), [(4, 16, 5), (1, 3, 131), (2, 137, 1)])
def test_skewed_and_empty_rows(target, text, heads, key_width, width):
    long_row = 130 if target.long_row < 1000 else target.long_row
    lengths = [2, 0, long_row, 1, 0] if heads == 1 or long_row > 1000 else [2, 0, 9, 1, 0]
    check(target, text, *problem(lengths, heads, key_width, width, device=target.device))


@every_float
def test_dtypes_and_an_epilogue(target, dtype):
    then, bias = "t0 = add(acc, x0); t1 = relu(t0); return acc, t1", torch.randn(12).to(target.device, dtype)
    check(target, ATTENTION, *problem([3, 0, 5], 2, 4, 6, dtype, target.device), then, [bias])


def test_scores_that_are_huge_or_not_finite(target):
    lengths = [40, 3, 3, 3, 3]
    axes, heads, operands = problem(lengths, 1, 2, 2, device=target.device)
    entries = [(axes[0].ids == row).nonzero().flatten() for row in range(5)]
    bias = operands[2]
    operands[0].zero_()
    bias[entries[0][:35]], bias[entries[1]], bias[entries[2][1]] = -math.inf, -math.inf, math.nan
    bias[entries[3]] *= 1e30
    check(target, ATTENTION, axes, heads, operands)
    total = run(target.kernels, ATTENTION, axes, heads, operands, torch.float32)[1]
    assert total.isnan().flatten().tolist() == [False, True, True, False, False]


def test_the_bits_do_not_depend_on_the_threads():
    arguments, threads = problem([20, 9000, 0, 5000] + [30] * 500, 4, 16, 5), torch.get_num_threads()
    try:
        results = [
            torch.set_num_threads(n) or run(Kernels("cpu"), ATTENTION, *arguments, torch.float32)
            for n in (1, 3)
        ]
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


def test_exp_over_the_whole_range_of_floats():
    x = torch.cat(
        [torch.linspace(-110, 95, 200_001), torch.tensor([math.inf, -math.inf, math.nan, 0, -1e38])]
    )
    [y] = run_program("t0 = exp(x0[e]); return each(t0)", [], len(x), 1, [x], [x.dtype])
    torch.testing.assert_close(y.flatten(), x.double().exp().float(), rtol=2.4e-7, atol=2e-45, equal_nan=True)


def test_bad_input():
    ids, x = torch.tensor([0, 3]), torch.ones(3, 2)
    arguments = [(ids, IDS, 4), (ids, IDS, 4)], 2, 1, [x], [x.dtype]
    assert message_of(ValueError, run_program, "return sum(x0[j])", *arguments) == (
        "edge_program: x0[j] needs 4 rows, but has shape (3, 2)"
    )
    assert "cannot read 'system(x0[j])'" in message_of(
        ValueError, run_program, "return system(x0[j])", *arguments
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_has_the_same_bits_in_vectors_of_any_width(dtype):
    """Backward finds a maximum's winner by computing the terms again, perhaps with heads."""
    steps = (
        "t0 = tanh(x0[e,h]); t1 = exp(t0); t2 = mul(t1, t0); t3 = add(t2, t1); t4 = erf(t3); t5 = sigmoid(t4)"
    )
    x, axes = torch.randn(500, 16, dtype=dtype), [(torch.arange(500), IDS, 500)]
    wide, narrow = (run_program(f"{steps}; return max(t5, 0.0)", axes, 500, h, [x], [dtype]) for h in (1, 8))
    assert torch.equal(*wide, *narrow)


def test_a_prepared_call_follows_sizes_strides_and_order(monkeypatch):
    def call(rows, nnz, width=16, in_order=False, strided=False, missing=0):
        row, col = torch.randint(rows, (2, nnz))
        row = row.sort().values if in_order else row
        x, w, scale = torch.randn(rows - missing, width), torch.randn(nnz), torch.randn(rows, 1)
        x = x.T.contiguous().T if strided else x
        text, then = "t0 = mul(x0[j], x1[e]); return sum(t0)", "t0 = mul(acc, x0); return t0"
        arguments = [row, col], [IDS, IDS], [rows, rows], nnz, 1, [x, w], torch.float32
        [y] = primitive.OPERATOR(text, *arguments, then, [scale], ["float32"])
        terms = x.double()[col] * w[:, None]
        close(y, torch.zeros(rows, width).double().index_add(0, row, terms) * scale)

    for options in ({"rows": 1}, {"rows": 5, "width": 3}, {"rows": 5, "strided": True}, {"rows": 5}):
        call(nnz=20, **options)
    with pytest.raises(Exception, match="needs 8 rows"):
        call(8, 20, missing=1)
    call(7, 20, strided=True)
    monkeypatch.delattr(primitive, "check_operands")  # so only a prepared call can run
    call(40, 300), call(1, 3), call(6, 0), call(9, 50, in_order=True), call(9, 50, width=3)
