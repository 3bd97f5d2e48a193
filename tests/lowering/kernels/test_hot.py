from collections import Counter

import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels import build
from sparse_dispatch.lowering.kernels.cpu import hot, sampled_dot, segment_reduce
from sparse_dispatch.lowering.kernels.cpu.scatter_product import suits_scattering
from support import FLOATS, close, dense64, sparse


@pytest.fixture
def asked(monkeypatch):
    """The kernels that are asked for, as in a new process with an empty cache."""
    for name, value in {
        "COLD_CALLS": 2,
        "_hot": set(),
        "_calls": Counter(),
        "is_built": lambda *_: False,
    }.items():
        monkeypatch.setattr(hot, name, value)
    found = []
    for module in (segment_reduce, sampled_dot):
        kernel = module._kernel
        monkeypatch.setattr(module, "_kernel", lambda *key, kernel=kernel: found.append(key) or kernel(*key))
    return found


def step(a, x, grad):
    a, x = a.detach().requires_grad_(), x.detach().requires_grad_()
    (y := a @ x).backward(grad)
    return y.detach(), x.grad, a.grad.values()


def operands(width, dtype):
    dense = torch.randn(80, 5000) * (torch.rand(80, 5000) < 0.01)
    dense[3] = torch.randn(5000)  # which is summed in blocks
    return (
        sd.wrap(dense.to(dtype).to_sparse_csr()),
        torch.randn(5000, width).to(dtype),
        torch.randn(80, width).to(dtype),
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 3, 7, 24, 64, 107])
def test_no_bit_changes_when_a_call_proves_hot(asked, width, dtype):
    a, x, grad = operands(width, dtype)
    cold, _, specialised = (step(a, x, grad) for _ in range(3))
    assert len(hot._hot) == 3 - suits_scattering(5000, a._nnz(), grad, "csc")  # which has no general form
    assert all(map(torch.equal, cold, specialised))
    close(cold[0], dense64(a) @ x.double(), dtype)
    close(cold[1], dense64(a).T @ grad.double(), dtype)


def test_widths_and_dtypes_share_their_first_kernels(asked):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for width in (16, 17, 32, 48, 100):
            step(*operands(width, dtype))
    assert len(set(asked)) == 3 and not hot._hot


def test_a_large_call_or_a_kernel_on_disk_is_hot_at_once(asked, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hot, "_MOST_COLD_WORK", 1000)
        sd.wrap(sparse(30, 400, kind="csr", density=0.05)) @ torch.randn(400, 64)
    assert len(hot._hot) == 1
    hot._hot.clear()
    monkeypatch.setattr(hot, "is_built", build.is_built)
    sd.wrap(sparse(30, 400, kind="csr", density=0.05)) @ torch.randn(400, 64)
    assert len(hot._hot) == 1 and len(set(asked)) == 1
