import pytest
import torch

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.select import REFERENCE, Kernels
from sparse_dispatch.lowering.primitives.matrix import Entries
from support import close

# Unsorted, with a duplicate, and nothing in block row 1 or block column 2.
ROW, COL = torch.tensor([2, 0, 2, 2]), torch.tensor([1, 3, 1, 0])
CPU = torch.device("cpu")


def check(kernels, device, block, samples, dtype=torch.float32, by_column=False, pattern=(ROW, COL, 3, 4)):
    row, col, rows, columns = pattern
    height, breadth = block

    def random(*shape):
        if by_column:
            return torch.randn(*shape[:-2], shape[-1], shape[-2]).to(device, dtype).mT
        return torch.randn(shape).to(device, dtype)

    blocks, x = random(len(row), *block), random(samples, columns * breadth)
    grad, output = random(samples, rows * height), random(samples, rows * height)
    bias = None if by_column else torch.randn(rows * height).to(device, dtype)
    sampled, acc = blocks.new_full(blocks.shape, torch.nan), accumulation_dtype(dtype)
    axes = Entries(row.to(device), col.to(device)).axes(rows, columns, device)
    unused = (torch.bincount(col, minlength=columns) == 0).repeat_interleave(breadth).to(device)
    with_nan = x.clone().masked_fill_(unused, torch.nan)
    kernels.block_linear(*axes, blocks, with_nan, bias, acc, output)
    kernels.sampled_blocks(*axes, grad, with_nan, acc, sampled)

    weight = torch.zeros(rows, columns, *block).double().index_put((row, col), blocks.cpu().double(), True)
    expected = x.cpu().double() @ weight.transpose(1, 2).reshape(rows * height, -1).t()
    close(output, expected if bias is None else expected + bias.cpu())
    whole = grad.cpu().double().t() @ x.cpu().double()
    close(sampled, whole.view(rows, height, columns, breadth)[row, :, col])
    return output, sampled


def random_pattern(rows, columns, count):
    return torch.randint(rows, (count,)), torch.randint(columns, (count,)), rows, columns


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("block", [(1, 1), (2, 3), (4, 8), (36, 40)], ids=str)
def test_block_shapes(target, block, by_column):
    check(target.kernels, target.device, block, 70, by_column=by_column)


@pytest.mark.parametrize("block", [(1, 1), (8, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_dtypes(target, block, dtype):
    check(target.kernels, target.device, block, 3, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reference(dtype):
    with torch.autocast("cpu", torch.float16):
        check(REFERENCE, CPU, (2, 3), 5, dtype)


@pytest.mark.parametrize("samples", [1, 13, 32, 129])
@pytest.mark.parametrize("block", [(1, 1), (4, 4)], ids=str)
def test_tiles_of_samples(block, samples):
    check(Kernels("cpu"), CPU, block, samples, pattern=random_pattern(101, 53, 400))


def test_transposed_weights_of_a_large_batch():
    check(Kernels("cpu"), CPU, (1, 1), 1100, by_column=True, pattern=random_pattern(50, 60, 300))


def test_rows_that_cross_several_strips():
    check(Kernels("cpu"), CPU, (1, 1), 150, pattern=(*(torch.rand(60, 500) < 0.5).nonzero().t(), 60, 500))


def test_long_rows():
    check(Kernels("cpu"), CPU, (4, 4), 1, pattern=random_pattern(1, 3000, 5000))


@pytest.mark.parametrize("block", [(1, 1), (4, 4)], ids=str)
def test_threads_change_no_bit(block):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 7):  # with their own panels, and sharing them
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            results.append(check(Kernels("cpu"), CPU, block, 1100, pattern=random_pattern(200, 100, 3000)))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_tf32_follows_the_setting_of_torch():
    pytest.importorskip("triton")
    from sparse_dispatch.lowering.kernels.triton.block_tiles import dot_constants

    x = torch.ones(1)
    assert dot_constants(1, 32, 32, x, x)["PRECISION"] == "ieee"
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        assert dot_constants(1, 32, 32, x, x)["PRECISION"] == "tf32"
        assert dot_constants(1, 32, 32, x, x.half())["PRECISION"] == "ieee"
    finally:
        settings.fp32_precision = before
