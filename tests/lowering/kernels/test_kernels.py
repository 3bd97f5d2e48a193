"""Each set of kernels against the reference in float64. Without a GPU, Triton's run in its interpreter."""

from types import SimpleNamespace

import pytest
import torch

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir import epilogue
from sparse_dispatch.lowering.ir.operations import POINTWISE
from sparse_dispatch.lowering.ir.updates import Terms, Update, row_mean
from sparse_dispatch.lowering.kernels.select import REFERENCE
from sparse_dispatch.lowering.primitives.matrix import Entries
from support import close, every_float

COLUMNS = 11


@pytest.fixture
def target(target, request):
    """The interpreter is slow, so it gets shorter pieces, and long rows to match."""
    if target.long_row < 1000:
        request.getfixturevalue("short_pieces")
        target.long_row = 20
    return target


def axes(lengths, device, shuffled=False):
    row = torch.repeat_interleave(torch.tensor(lengths))
    row = row[torch.randperm(len(row))] if shuffled else row
    col = torch.randint(COLUMNS, row.shape, generator=torch.Generator().manual_seed(0))
    return Entries(row.to(device), col.to(device)).axes(len(lengths), COLUMNS, device)


def check_segment_reduce(target, row, col, weights, x, program="return acc", operands=(), dtypes=None):
    program, shape = epilogue.parse(program), (row.size, x.size(1))
    operands = [t.expand(shape) for t in operands]
    outputs = [x.new_empty(shape, dtype=dtype) for dtype in dtypes or [x.dtype]]
    target.kernels.segment_reduce(
        row, col, weights, x, accumulation_dtype(x.dtype), program, operands, outputs
    )
    expected = [x.new_empty(shape, dtype=torch.float64) for _ in outputs]
    REFERENCE.segment_reduce(row, col, weights, x, torch.float64, program, operands, expected)
    for output, oracle in zip(outputs, expected, strict=True):
        close(output, oracle)


def check_sampled_dot(target, row, col, width, dtype):
    p, q = (torch.randn(axis.size, width + 2, device=target.device).to(dtype)[:, 1:-1] for axis in (row, col))
    output = p.new_empty(row.nnz)
    target.kernels.sampled_dot(row, col, p, q, accumulation_dtype(dtype), output)
    close(output, (p.double() @ q.double().t())[row.ids, col.ids])


def test_the_reference_is_the_dense_product():
    row, col = axes([3, 0, 20], torch.device("cpu"), shuffled=True)
    weights, x, output = (
        torch.randn(23).double(),
        torch.randn(COLUMNS, 4).double(),
        torch.empty(3, 4).double(),
    )
    REFERENCE.segment_reduce(row, col, weights, x, torch.float64, epilogue.IDENTITY, (), [output])
    close(output, x.new_zeros(3, COLUMNS).index_put((row.ids, col.ids), weights, accumulate=True) @ x)
    check_sampled_dot(SimpleNamespace(kernels=REFERENCE, device="cpu"), row, col, 5, torch.float32)


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 17, 64, 67, 200, 256])
def test_widths(target, width):
    row, col = axes([3, 0, 1, 9, 0], target.device)
    weights, x = (
        torch.randn(row.nnz, device=target.device),
        torch.randn(COLUMNS, width + 3, device=target.device),
    )
    check_segment_reduce(target, row, col, weights, x[:, 2:-1])
    check_sampled_dot(target, row, col, width, torch.float32)


@every_float
@pytest.mark.parametrize("width", [3, 33])
def test_dtypes_on_skewed_rows(target, dtype, width):
    row, col = axes([0, 5, target.long_row, 1, target.long_row // 2, 0], target.device, shuffled=True)
    weights, x = (
        torch.randn(shape, device=target.device).to(dtype) for shape in [(row.nnz,), (COLUMNS, width)]
    )
    check_segment_reduce(target, row, col, weights, x)
    check_sampled_dot(target, row, col, width, dtype)


def test_rows_that_end_on_block_boundaries(target):
    block = 8 if target.long_row < 1000 else 2048
    row, col = axes([block, 0, 0, 2 * block, block - 1, 1, block], target.device)
    check_segment_reduce(target, row, col, None, torch.randn(COLUMNS, 8, device=target.device))


def test_absent_indices_and_no_entries(target):
    ids, x = torch.tensor([2, 0, 2], device=target.device), torch.randn(3, 8, device=target.device)
    for entries in (
        Entries(ids, None),
        Entries(ids.sort().values, None),
        Entries(None, ids),
        Entries(ids[:0], ids[:0]),
    ):
        check_segment_reduce(target, *entries.axes(3, 3, target.device), None, x)


def test_64_bit_indices(target):
    row, col = axes([3, 0, 5], target.device, shuffled=True)
    for axis in (row, col):
        wide = type(axis)(axis.stored.long(), axis.size, axis.nnz, axis.device)
        wide.grouping = type(wide.grouping)(*(t if t is None else t.long() for t in wide.grouping))
        row, col = (wide, col) if axis is row else (row, wide)
    weights, x = torch.randn(8, device=target.device), torch.randn(COLUMNS, 8, device=target.device)
    check_segment_reduce(target, row, col, weights, x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [3, 20])
def test_every_epilogue_operation(target, dtype, width):
    binary = ["add", "sub", "mul", "div", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]
    arguments = dict.fromkeys(binary, "acc, x0") | {"where": "x1, acc, -inf"}
    # The interpreter truncates to bfloat16 instead of rounding.
    names = [name for name in POINTWISE if name != "to_bfloat16" or target.long_row > 1000]
    steps = [f"t{i} = {name}({arguments.get(name, 'acc')})" for i, name in enumerate(names)]
    program = "; ".join([*steps, "return " + ", ".join(f"t{i}" for i in range(len(names)))])

    special = torch.tensor([0, 1e-9, -1e-3, 0.25, -2, 5, torch.inf, -torch.inf, torch.nan])
    x = (special[:, None] * torch.linspace(1, 2, width)).to(target.device, dtype)
    row, col = Entries(None, None).axes(len(x), len(x), target.device)
    operands = x[3], torch.arange(len(x), device=target.device)[:, None] % 2 == 0
    check_segment_reduce(target, row, col, None, x, program, operands, [dtype] * len(names))


@every_float
def test_epilogue_with_several_outputs(target, dtype):
    row, col = axes([3, 0, target.long_row, 9], target.device)
    x, bias, residual = (
        torch.randn(s, device=target.device).to(dtype) for s in [(COLUMNS, 19), (19,), (4, 19)]
    )
    program = "t0 = add(acc, x0); t1 = relu(t0); t2 = le(t1, 0.0); t3 = add(t1, x1); return t3, t2, acc"
    check_segment_reduce(
        target, row, col, None, x, program, (bias, residual), [dtype, torch.bool, torch.float16]
    )


def test_cpu_results_do_not_depend_on_the_thread_count():
    from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce

    entries = Entries((torch.rand(200_000) ** 8 * 3000).long(), torch.randint(500, (200_000,)))
    weights, x, threads = torch.randn(200_000), torch.randn(500, 16), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(n) or segment_reduce(entries, weights, x, 3000) for n in (1, 2, 5)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)
    close(
        results[0],
        torch.zeros(3000, 500).double().index_put(entries[:2], weights.double(), True) @ x.double(),
    )


@every_float
@pytest.mark.parametrize(("width", "sign"), [(1, 1), (19, -1)])
def test_segment_argmax(target, dtype, width, sign):
    row, col = axes([3, 0, 1, 40, target.long_row, 0], target.device, shuffled=True)
    weights, x = (
        torch.randint(-3, 4, s, device=target.device).to(dtype) for s in [(row.nnz,), (COLUMNS, width)]
    )
    x[4, -1], weights[-row.nnz // 2 :: 700] = torch.nan, 9  # some winners come late in the long row
    terms = (sign * weights[:, None].double() * x[col.ids]).cpu()
    members = [(row.ids.cpu() == i).nonzero().flatten() for i in range(row.size)]
    expected = [k[terms[k].argmax(0)].tolist() if len(k) else [row.nnz] * width for k in members]
    for kernels in (target.kernels, REFERENCE):
        output = x.new_empty((row.size, width), dtype=torch.int64)
        kernels.segment_argmax(row, col, weights, x, sign, accumulation_dtype(dtype), output)
        assert output.tolist() == expected


def every_operation(g, table, by_element, by_row, rate):
    by_row = by_row + row_mean(g * g)
    return table - g * rate / by_row.sqrt(), by_element.maximum(g), by_row


@every_float
@pytest.mark.parametrize(
    ("width", "grouped"), [(1, True), (23, True), (150, True), (23, False), (2100, True)]
)
def test_update_rows(target, dtype, width, grouped):
    def random(*shape):
        return torch.randn(shape, device=target.device).to(dtype)

    row, col = axes([3, 0, target.long_row, 1, 0], target.device, shuffled=True)
    terms, acc = Terms(None, None, None, random(5, width)), accumulation_dtype(dtype)
    g = terms.x.double()
    if grouped:
        terms = Terms(row.ids.long(), col.ids.long(), random(row.nnz), random(COLUMNS, width))
        g = g.zero_().index_add_(0, terms.ids, terms.weights.double()[:, None] * terms.x[terms.sources])
    tables = random(5, width + 1)[:, 1:], random(5, width).to(acc), random(5).abs().to(acc) + 1
    before = [t.double().reshape(5, -1).clone() for t in tables]
    expected = every_operation(g, *before, 0.5)
    for kernels in (target.kernels, REFERENCE):
        copies = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device).copy_(t) for t in tables
        ]
        kernels.update_rows(every_operation, [Update(terms, copies, [0.5])], acc)
        for table, new, old in zip(copies, expected, before, strict=True):
            close(table.reshape(5, -1), new.where(g.any(1, keepdim=True), old))


def assign(g, table):
    return (g,)


@pytest.mark.parametrize(
    ("dtype", "low", "gap"),
    [(torch.bfloat16, -1, -(2**-7)), (torch.float16, 2, 2**-9), (torch.float16, 2**-22, 2**-24)],
)
def test_stochastic_rounding(target, dtype, low, gap):
    g = torch.full((40, 103), low + 0.3 * gap, device=target.device)
    g[0, :4] = special = torch.tensor([torch.inf, -torch.inf, torch.nan, low])
    for kernels in (target.kernels, REFERENCE):
        table = torch.zeros_like(g, dtype=dtype)
        kernels.update_rows(assign, [Update(Terms(None, None, None, g), [table], [], 7)], torch.float32)
        steps = (table[1:].double() - low) / gap
        assert steps.unique().tolist() == [0, 1] and abs(steps.mean() - 0.3) < 0.03
        torch.testing.assert_close(table[0, :4].cpu().float(), special, rtol=0, atol=0, equal_nan=True)


def test_update_rows_checks_every_table_first(target):
    tables, x = torch.zeros(2, 3, 4, device=target.device), torch.ones(2, 4, device=target.device)
    ids = torch.tensor([[0, 1], [2, 3]], device=target.device)
    updates = [Update(Terms(i, None, None, x), [table], []) for i, table in zip(ids, tables, strict=True)]
    if target.device.type == "cuda":
        pytest.skip("a device-side assertion would end the process's use of the GPU")
    error = IndexError if target.kernels.package == "cpu" else RuntimeError
    with pytest.raises(
        error, match=r"id 3 is out of range for a table of 3 rows|update_rows: an id is out of range"
    ):
        target.kernels.update_rows(assign, updates, torch.float32)
    assert not tables.any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_repeat_indices(target, dtype):
    nnz = 300 if target.long_row < 1000 else 270_000
    source = torch.randint(1000, (nnz,), dtype=dtype, device=target.device)
    sources, steps, sizes = [None, source, None, source], [2 * nnz, 2, 1, 1], [3, nnz, 2, nnz]
    output, expected = source.new_empty((2, 4, 6 * nnz))
    target.kernels.repeat_indices(sources, steps, sizes, output)
    REFERENCE.repeat_indices(sources, steps, sizes, expected)
    assert torch.equal(output, expected)
