"""Each set of kernels against the reference in float64. Without a GPU, Triton's run in its interpreter."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from sparse_dispatch.lowering import epilogue
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels import reference
from sparse_dispatch.lowering.primitives.matrix import Entries
from support import close, every_float

COLUMNS = 11


@pytest.fixture(params=["cpu", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request):
    if request.param != "cpu":
        pytest.importorskip("triton")
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    name = "cpu" if request.param == "cpu" else "triton"
    return SimpleNamespace(
        kernels=importlib.import_module(f"sparse_dispatch.lowering.kernels.{name}"),
        device=torch.device("cuda:0" if request.param == "gpu" else "cpu"),
        long_row=300 if request.param == "interpreter" else 9000,
    )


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
    reference.segment_reduce(row, col, weights, x, torch.float64, program, operands, expected)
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
    reference.segment_reduce(row, col, weights, x, torch.float64, epilogue.IDENTITY, (), [output])
    close(output, x.new_zeros(3, COLUMNS).index_put((row.ids, col.ids), weights, accumulate=True) @ x)
    check_sampled_dot(SimpleNamespace(kernels=reference, device="cpu"), row, col, 5, torch.float32)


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
    block = 128 if target.long_row < 1000 else 2048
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
    names = [name for name in epilogue.OPERATIONS if name != "to_bfloat16" or target.long_row > 1000]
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
