"""The emulator computes what torch does, for all kinds of kernels."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from ptx import driver
from support import close, every_float, message_of


@triton.jit
def across_threads(x, sums, peaks, running, ordered, flipped):
    row, column = tl.arange(0, 8), tl.arange(0, 64)
    at = row[:, None] * 64 + column[None, :]
    tile = tl.load(x + at)
    tl.store(sums + column, tl.sum(tile, 0))
    tl.store(peaks + row, tl.argmax(tile, 1))
    tl.store(running + at, tl.cumsum(tile, 1))
    tl.store(ordered + at, tl.sort(tile, 1))
    tl.store(flipped + column[:, None] * 8 + row[None, :], tl.trans(tile))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64], ids=str)
def test_reductions_scans_and_sorts(dtype):
    x = (torch.randperm(512) - 200).view(8, 64).to(dtype)
    expected = [x.sum(0), x.argmax(1), x.cumsum(1), x.sort(1).values, x.t().contiguous()]
    across_threads[(1,)](x, *(found := [torch.empty_like(t) for t in expected]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@triton.jit
def add_atomically(index, x, sums):
    k = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    column = tl.arange(0, 8)[None, :]
    tl.atomic_add(sums + tl.load(index + k) * 8 + column, tl.load(x + k * 8 + column))


@every_float
def test_atomic_sums(dtype):
    index, x = torch.randint(9, (192,)), torch.randint(-3, 4, (192, 8)).to(dtype)
    add_atomically[(1, 3)](index, x, sums := torch.zeros(9, 8, dtype=dtype))
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, index, x))


@triton.jit
def other_atomics(x, peak, owner, winners):
    tl.atomic_max(peak, tl.load(x + tl.program_id(0)))
    tl.store(winners + tl.program_id(0), tl.atomic_cas(owner, -1, tl.program_id(0)) == -1)


def test_atomic_maxima_and_swaps():
    x, peak, owner = torch.randn(9), torch.tensor(-9.0), torch.tensor(-1, dtype=torch.int32)
    other_atomics[(9,)](x, peak, owner, winners := torch.zeros(9, dtype=torch.bool))
    assert peak == x.max() and winners.nonzero().item() == owner


@triton.jit
def product(a, b, c, depth, PRECISION: tl.constexpr):
    i, k, total = tl.arange(0, 64), tl.arange(0, 32), tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + i[:, None] * depth + start + k[None, :])
        right = tl.load(b + (start + k[:, None]) * 64 + i[None, :])
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(c + i[:, None] * 64 + i[None, :], total)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_tensor_cores_take_sm_80(dtype):
    a, b = (torch.randint(-9, 9, shape).to(dtype) for shape in ((64, 96), (96, 64)))
    kernel = product[(1,)](a, b, c := torch.empty(64, 64), 96, "tf32")
    assert torch.equal(c, a.float() @ b.float())
    assert ".target sm_80" in kernel.asm["ptx"] and "mma.sync" in kernel.asm["ptx"]


@triton.jit
def convert(x, y):
    k = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + k, tl.load(x + k).to(y.dtype.element_ty))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_and_every_tie(half):
    halves = torch.arange(2**16).to(torch.int16).view(half)
    kernel = convert[(64,)](halves, wide := torch.empty(2**16))
    assert ".target sm_90" in kernel.asm["ptx"]
    torch.testing.assert_close(wide, halves.float(), rtol=0, atol=0, equal_nan=True)
    x = torch.cat([wide * 1.3, wide / 2 + wide.roll(1) / 2])
    convert[(128,)](x, narrow := torch.empty(2**17, dtype=half))
    torch.testing.assert_close(narrow, x.to(half), rtol=0, atol=0, equal_nan=True)


@triton.jit
def functions(x, y):
    k = tl.arange(0, 128)
    v = tl.load(x + k)
    results = libdevice.exp(v), libdevice.log1p(v * v), libdevice.tanh(v), libdevice.erf(v), tl.floor(v)
    for i in tl.static_range(5):
        tl.store(y + i * 128 + k, results[i])
    if v.dtype == tl.float32:  # large angles take a table and local memory
        tl.store(y + 5 * 128 + k, libdevice.sin(v * 65536))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_libdevice(dtype):
    functions[(1,)](x := torch.randn(128, dtype=dtype) * 3, y := torch.zeros(6, 128, dtype=dtype))
    sines = (x * 65536).sin() * (dtype == torch.float32)
    expected = torch.stack([x.exp(), (x * x).log1p(), x.tanh(), x.erf(), x.floor(), sines])
    torch.testing.assert_close(y, expected, rtol=8 * torch.finfo(dtype).eps, atol=0)


@triton.jit
def integers(a, b, y):
    k = tl.arange(0, 128)
    p, q = tl.load(a + k), tl.load(b + k)
    results = p // q, p % q, p // 7, p >> (q & 15), p << (q & 15), tl.abs(p), tl.minimum(p, q), p * q
    for i in tl.static_range(8):
        tl.store(y + i * 128 + k, results[i])


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(dtype):
    most = torch.iinfo(dtype).max
    p, q = torch.randint(-most, most, (128,), dtype=dtype), torch.randint(-99, 99, (128,), dtype=dtype) | 1
    integers[(1,)](p, q, y := torch.empty(8, 128, dtype=dtype))
    quotient, seventh = (p.div(divisor, rounding_mode="trunc") for divisor in (q, 7))
    expected = [quotient, p.fmod(q), seventh, p >> (q & 15), p << (q & 15), p.abs(), p.minimum(q), p * q]
    assert torch.equal(y, torch.stack(expected))


def test_kernels_that_inductor_generates(fresh_compiler):
    def function(x, index):
        return x[index].softmax(1).cumsum(1) + torch.nn.functional.gelu(x).sum(0)

    x, index = torch.randn(30, 20, requires_grad=True), torch.randint(30, (70,))
    wide, compiled = x.detach().double().requires_grad_(), torch.compile(function)
    with driver.launched_kernels() as names:
        (y := compiled(x, index)).square().sum().backward()
    (expected := function(wide, index)).square().sum().backward()
    close(y, expected), close(x.grad, wide.grad)
    assert names and all(name.startswith("triton_") for name in names)
    assert "device-side assertion" in message_of(RuntimeError, compiled, x, index + 30)


def test_a_kernel_that_is_placed_in_inductors_code(fresh_compiler):
    @torch.library.triton_op("ptx_tests::widen", mutates_args=())
    def widen(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x, dtype=torch.float64)
        torch.library.wrap_triton(convert)[(1,)](x, y)
        return y

    x = torch.randn(1024)
    with driver.launched_kernels() as names:
        assert torch.equal(torch.compile(lambda x: widen(-x), fullgraph=True)(x), -x.double())
    assert [name.split("_")[0] for name in names] == ["triton", "convert"]
