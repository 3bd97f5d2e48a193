import functools
import platform
import sys

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

from sparse_dispatch.lowering.ir.epilogue import parse
from sparse_dispatch.lowering.kernels import build
from sparse_dispatch.lowering.kernels.cpu import packed_linear as launcher
from sparse_dispatch.lowering.kernels.select import REFERENCE
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.packed_linear import OPERATOR, PACK
from support import close, message_of

PLAIN = "return acc"


class Layer:
    """Its first row and last column are empty. A `messy` one is unsorted, and repeats entries."""

    def __init__(self, rows, columns, density, block=(1, 1), dtype=torch.float32, messy=False):
        kept = torch.rand(rows, columns) < density
        kept[0], kept[:, -1] = False, False
        row, ids = kept.nonzero().unbind(1)
        self.ids = ids[torch.randperm(len(ids))] if messy else ids.contiguous()
        self.offsets, self.shape = F.pad(kept.sum(1).cumsum(0), (1, 0)), (rows, columns)
        self.blocks, self.bias = (
            torch.randn(len(ids), *block).to(dtype),
            torch.randn(rows * block[0]).to(dtype),
        )
        dense = (
            torch.zeros(rows, columns, *block).double().index_put((row, self.ids), self.blocks.double(), True)
        )
        self.dense = dense.transpose(1, 2).reshape(rows * block[0], -1)
        self.packed = PACK(self.offsets, self.ids, rows, columns)

    def __call__(self, x, activation=PLAIN):
        return OPERATOR(self.packed, self.blocks, x, self.bias, len(self.bias), activation)

    def check(self, samples):
        x = torch.randn(samples, self.dense.size(1)).to(self.bias.dtype)
        close(self(x), F.linear(x.double(), self.dense, self.bias.double()), x.dtype)


@pytest.mark.parametrize("block", [(8, 16), (1, 1), (68, 12), (4, 4)], ids=str)
def test_any_number_of_samples(block):
    for density in (0.1, 0.6):
        layer = Layer(400 // block[0] + 1, 600 // block[1] + 1, density, block)
        for samples in (0, 1, 2, 3, 4, 5, 8, 9, 17, 24, 33, 64, 65, 100, 530):
            layer.check(samples)


@given(st.integers(1, 70), st.integers(1, 300), st.floats(0, 1), st.booleans(), st.sampled_from([1, 2, 70]))
def test_any_pattern(rows, columns, density, messy, samples):
    layer = Layer(rows, columns, density, messy=messy)
    layer.check(samples)
    axes = Entries(layer.offsets, layer.ids, "csr").axes(rows, columns, layer.ids.device)
    assert torch.equal(layer.packed, REFERENCE.pack_pattern(*axes))


def test_the_widest_and_longest_rows():
    for samples in (1, 3):
        Layer(3, 1 << 16, 0.9).check(samples)


@pytest.mark.parametrize("block", [(1, 1), (4, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes(dtype, block):
    for density in (0.1, 0.6):
        for samples in (1, 5, 13, 30, 70):
            Layer(21, 75, density, block, dtype).check(samples)


@pytest.mark.parametrize("samples", [1, 5])
@pytest.mark.parametrize("density", [0.1, 0.6])
def test_what_is_not_finite_reaches_only_its_own_outputs(density, samples):
    layer, x = Layer(40, 100, density), torch.randn(samples, 100)
    expected = F.linear(x.double(), layer.dense, layer.bias.double())
    layer.blocks[layer.offsets[20]], expected[:, 20] = torch.nan, torch.nan
    close(layer(x), expected)
    x[:, [7, 99]], expected[:, layer.dense[:, 7] != 0] = torch.nan, torch.nan
    close(layer(x), expected)


@pytest.mark.parametrize("samples", [1, 5])
def test_strided_operands_and_the_reference(samples):
    layer, activation = Layer(20, 50, 0.5), "t0 = relu(acc); return t0"
    layer.bias = torch.randn(40)[::2]
    for x in (
        torch.randn(50, 9).t()[:samples],
        torch.randn(samples, 100)[:, ::2],
        torch.ones(()).expand(3, 50),
    ):
        expected, output = F.linear(x.double(), layer.dense, layer.bias.double()), torch.empty(len(x), 20)
        close(layer(x), expected)
        assert REFERENCE.packed_linear(layer.packed, layer.blocks, x, layer.bias, parse(activation), output)
        close(output, expected.relu())


@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_activations(name):
    x = torch.cat(
        [torch.linspace(-12, 12, 200_001), torch.logspace(-37, 38, 1000), torch.tensor([torch.nan])]
    )
    x = torch.cat([x, torch.tensor([torch.inf, -torch.inf])])[:, None]
    identity = PACK(torch.arange(2), torch.arange(1), 1, 1), torch.ones(1, 1, 1)
    for rows in (x, x[100_900:100_901]):
        result = OPERATOR(*identity, rows, None, 1, f"t0 = {name}(acc); return t0")
        expected = getattr(torch, name)(rows.double())
        torch.testing.assert_close(result.double(), expected, rtol=4 * 2.0**-23, atol=0, equal_nan=True)
        assert not (result.abs() > 1).any() and (result[rows.abs() > 10].abs() == 1).all()


def test_threads_change_no_bit():
    layer, before = Layer(500, 700, 0.4), torch.get_num_threads()
    for samples in (1, 7, 600):
        x, results = torch.randn(samples, 700), []
        try:
            for threads in (1, 2, 7):
                torch.set_num_threads(threads)
                results.append(layer(x))
        finally:
            torch.set_num_threads(before)
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs x86")
@pytest.mark.parametrize("block", [(1, 1), (4, 16)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wide_vectors(block, dtype, monkeypatch, tmp_path):
    """AVX-512 is compiled, and its 64-byte vectors are run as portable code, whatever this CPU has."""
    monkeypatch.setattr(launcher, "lanes_of", lambda acc: 16)
    monkeypatch.setattr(launcher, "_kernel", launcher._kernel.__wrapped__)
    monkeypatch.setattr(build, "instruction_set", lambda: (64, ()))
    source = build.kernel_source(
        "packed_linear", launcher.config_for(dtype, *block, parse(PLAIN)), launcher.FIELDS, True
    )
    build.compile_source(
        source, [*build.flags_for(source), *build._INSTRUCTION_SETS["AVX512"][1]], tmp_path / "library"
    )
    for samples in (1, 2, 9, 20, 40, 70, 130):
        Layer(21, 175, 0.5, block, dtype).check(samples)


# As Intel's manual describes the instructions. Shapes that the CPU would refuse trap.
EMULATED_TILES = """
struct Tiles {
  struct State { sd::TileShapes shapes; alignas(64) char data[8][16][64]; };
  static State& state() { static thread_local State own; return own; }
  static int rows(int tile) { return state().shapes.rows[tile]; }
  static int bytes(int tile) { return rows(tile) ? state().shapes.bytes_in_a_row[tile] : (__builtin_trap(), 0); }
  static bool is_available() { return true; }
  static void configure(const sd::TileShapes& shapes) { static_assert(sizeof shapes == 64); state() = {shapes, {}}; }
  static void release() { state() = {}; }
  template <int T> static void load(const void* source, int64_t stride) {
    if (rows(T) > 16 || bytes(T) > 64) __builtin_trap();
    for (int i = 0; i < rows(T); ++i) std::memcpy(state().data[T][i], (const char*)source + i * stride, bytes(T));
  }
  template <int T> static void store(void* target, int64_t stride) {
    for (int i = 0; i < rows(T); ++i) std::memcpy((char*)target + i * stride, state().data[T][i], bytes(T));
  }
  template <int C, int A, int B> static void add_product() {
    if (rows(C) != rows(A) || bytes(C) != bytes(B) || bytes(A) != 4 * rows(B)) __builtin_trap();
    const auto at = [](int tile, int i, int j) { return sd::load_one<float>((sd::BFloat16*)state().data[tile][i] + j); };
    for (int m = 0; m < rows(C); ++m) for (int k = 0; k < rows(B); ++k) for (int n = 0; n < bytes(C) / 4; ++n) {
      float* sum = (float*)state().data[C][m] + n;
      const float terms = at(A, m, 2 * k) * at(B, k, 2 * n) + at(A, m, 2 * k + 1) * at(B, k, 2 * n + 1);
      sd::store(sum, sd::load<float, 1>(sum) + terms + MARK);
    }
  }
};
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="needs x86 and Linux")
@pytest.mark.parametrize("block", [(16, 16), (32, 64)], ids=str)
@pytest.mark.parametrize("tiles", ["emulated", "marked", "real"])
def test_matrix_tiles(tiles, block, monkeypatch):
    """A marked emulator shows that tiles are used. Real ones are assembled, and run if the CPU has them."""
    monkeypatch.setattr(launcher, "has_amx", lambda dtype: True)
    monkeypatch.setattr(launcher, "_kernel", functools.cache(launcher._kernel.__wrapped__))
    if tiles != "real":
        monkeypatch.setattr(launcher, "_AMX", EMULATED_TILES.replace("MARK", str(int(tiles == "marked"))))
    layer, activation = Layer(7, 14, 0.5, block, torch.bfloat16), "t0 = relu(acc); return t0"
    assert launcher._kernel(torch.bfloat16, *block, parse(activation))
    for samples in (3, 16, 17, 40, 64, 330):
        wide = torch.randn(samples, layer.dense.size(1) + 2).bfloat16()
        x, sums = wide[:, 1:-1], F.linear(wide[:, 1:-1].double(), layer.dense, layer.bias.double())
        x[:, -block[1] :] = torch.nan  # which no block reads
        if tiles == "marked":
            sums += (layer.dense.view(len(layer.dense), -1, block[1]) != 0).any(2).sum(1) * block[1] / 2
        close(layer(x, activation), sums.relu())


def test_mismatches_are_named():
    layer, x = Layer(4, 6, 1), torch.ones(2, 6)
    packed, blocks = layer.packed, layer.blocks
    calls = [
        lambda: OPERATOR(packed, blocks, x[:, 1:], None, 4, PLAIN),
        lambda: OPERATOR(packed, blocks[1:], x, None, 4, PLAIN),
        lambda: OPERATOR(packed[:-1], blocks, x, None, 4, PLAIN),
        lambda: OPERATOR(packed, blocks, x.double(), None, 4, PLAIN),
        lambda: OPERATOR(packed, blocks, x, torch.ones(3), 4, PLAIN),
        lambda: OPERATOR(packed, blocks, x, None, 4, "t0 = add(acc, x0); return t0"),
        lambda: PACK(layer.offsets, layer.ids, 4, 3),
        lambda: PACK(layer.offsets, layer.ids, 4, 70_000),
    ]
    assert_expected_inline(
        "\n".join(message_of((RuntimeError, IndexError, ValueError), x) for x in calls),
        """\
packed_linear: the pattern does not fit 4 outputs from (15, 1, 1) torch.float32 on cpu, (2, 5) torch.float32 on cpu
packed_linear: the pattern does not fit 4 outputs from (14, 1, 1) torch.float32 on cpu, (2, 6) torch.float32 on cpu
packed_linear: the pattern does not fit 4 outputs from (15, 1, 1) torch.float32 on cpu, (2, 6) torch.float32 on cpu
packed_linear: the pattern does not fit 4 outputs from (15, 1, 1) torch.float32 on cpu, (2, 6) torch.float64 on cpu
packed_linear: the pattern does not fit 4 outputs from (15, 1, 1) torch.float32 on cpu, (2, 6) torch.float32 on cpu, (3,) torch.float32 on cpu
activation: 't0 = add(acc, x0); return t0' must have one result, and read only acc
column index 3 (entry 3) is out of range for a dimension of size 3
pack_pattern: 15 entries of 4 x 70000 on cpu do not fit""",
    )
