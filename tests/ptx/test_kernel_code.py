"""What the compiled kernels look like."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from ptx import driver
from sparse_dispatch.lowering.kernels.triton.launch import launching_with
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.primitives.segment_reduce import FUSED_OPERATOR, segment_reduce
from support import close

pytestmark = pytest.mark.usefixtures("interpreted")
ENTRIES = Entries(torch.tensor([0, 2, 5]), torch.tensor([0, 2, 0, 1, 2]), "csr")


@contextlib.contextmanager
def compiled_kernels():
    found = []
    with launching_with(
        lambda kernel, n, arguments, options: found.append(kernel[(n,)](*arguments, **options))
    ):
        yield found


@pytest.mark.parametrize("width", [12, 40, 100])
def test_multiples_of_four_take_vectors(width):
    x, bias, weights = torch.randn(3, width), torch.randn(width), torch.randn(5)
    with compiled_kernels() as kernels:
        segment_reduce(ENTRIES, weights, x, 2)
        FUSED_OPERATOR(*ENTRIES, None, x, 2, "t0 = add(acc, x0); return t0", [bias], ["float32"])
        sampled_dot(ENTRIES, x[:2], x)
    plain, fused, *_, sampled = (kernel.asm["ptx"] for kernel in kernels)
    assert all("ld.global.v4" in code for code in (plain, fused, sampled))
    assert width < 32 or all(
        set(re.findall(r"st\.global(\.v4)?", code)) == {".v4"} for code in (plain, fused)
    )


def attend(a, x):
    return F.scaled_dot_product_attention(x[None, :1], x[None], x[None], a != 0)[0]


@pytest.mark.parametrize("operation", [torch.matmul, attend])
def test_lanes_share_a_narrow_row(monkeypatch, operation):
    from sparse_dispatch.lowering.kernels.triton import edge_program, schedule, segment_reduce

    def instructions(lanes):
        monkeypatch.setattr(schedule, "_MOST_LANES", lanes)
        segment_reduce.tiles_for.cache_clear(), edge_program._kernel.cache_clear()
        close(operation(a, x), operation(dense.double(), x.double()))
        before = driver.warp_instructions()
        operation(a, x)
        return driver.warp_instructions() - before

    dense, x, lanes = torch.rand(1, 120) + 1, torch.randn(120, 1), schedule._MOST_LANES
    a = sd.wrap(dense.to_sparse_csr()).clone()
    assert instructions(1) > 2 * instructions(lanes)


def test_every_launch_says_whether_arithmetic_is_fused():
    with launching_with(lambda *launch: seen.append(launch[3]["enable_fp_fusion"]) or run(*launch)) as run:
        seen = []
        segment_reduce(ENTRIES, None, torch.ones(3), 2)
    assert seen == [True]
