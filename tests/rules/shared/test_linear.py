import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import func

import sparse_dispatch as sd
from gpu_path import never_waiting
from sparse_dispatch.lowering.primitives import block_linear, sampled_blocks
from sparse_dispatch.lowering.primitives.matrix import Entries
from support import (
    agree,
    agree_compiled,
    close,
    compiled,
    dense64,
    every_float,
    message_of,
    sparse,
    stored_mask,
)

OFFSETS, IDS = torch.tensor([0, 3, 3, 4]), torch.tensor([1, 0, 1, 1])  # unsorted, repeated, and an empty line
ENTRIES = Entries(OFFSETS, IDS, "csr")


def weight(kind="bsr", dtype=torch.float32, device="cpu"):
    """12 x 6."""
    values = torch.randn(4, 4, 3).to(dtype)
    if kind == "by_column":
        values = values.mT.contiguous().mT
    if kind == "bsc":
        return torch.sparse_bsc_tensor(torch.tensor([0, 1, 4]), IDS * 2, values, (12, 6), device=device)
    if kind == "csr":
        return sparse(12, 6, kind="messy_csr", dtype=dtype, device=device)
    return torch.sparse_bsr_tensor(OFFSETS, IDS, values, (12, 6), device=device)


SPELLINGS = {
    "linear": (lambda w, x, b: F.linear(x, w, b), (2, 3, 6), (12,)),
    "vector": (lambda w, x, b: F.linear(x, w, b), (6,), (12,)),
    "no samples": (lambda w, x: F.linear(x, w), (0, 6)),
    "bias for each sample": (lambda w, x, b: F.linear(x, w, b), (5, 6), (5, 12)),
    "x @ w.t()": (lambda w, x: x @ w.t(), (5, 6)),
    "Conv1D": (lambda w, x, b: torch.addmm(b, x, w), (5, 12), (6,)),
    "w @ x": (lambda w, x: w @ x, (6, 5)),
    "w @ batch": (lambda w, x: w @ x, (2, 6, 3)),
    "strided": (lambda w, x, b: F.linear(x[::2, ::2], w, b[::2]), (5, 12), (24,)),
    "broadcast": (lambda w, x: F.linear(x.expand(5, 6), w).sum(), ()),
}


@pytest.mark.parametrize("kind", ["bsr", "by_column", "bsc", "csr"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling, kind, device):
    function, *shapes = SPELLINGS[spelling]
    dense = [torch.randn(shape, device=device) for shape in shapes]
    assert agree(function, weight(kind, device=device), *dense, sparse_result=False).is_contiguous()


@every_float
def test_dtypes(dtype, device):
    x, bias = (torch.randn(shape, device=device).to(dtype) for shape in [(4, 6), (12,)])
    assert agree(SPELLINGS["linear"][0], weight("bsr", dtype, device), x, bias).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_once(dtype):
    w, x = sd.wrap(torch.ones(4, 3003, dtype=dtype).to_sparse_bsr((4, 3))), torch.ones(2, 3003, dtype=dtype)
    assert F.linear(x, w, torch.full((4,), -3008.0, dtype=dtype)).unique().tolist() == [-5]


def test_no_blocks():
    agree(
        SPELLINGS["linear"][0], torch.zeros(12, 6).to_sparse_bsr((4, 3)), torch.randn(5, 6), torch.randn(12)
    )


@pytest.mark.parametrize("block", [None, (8, 4)], ids=str)
def test_a_step_never_waits_for_the_host(block, gpu):
    dense = torch.randn(16, 8, device=gpu).tril(-8)
    w = sd.wrap(dense.to_sparse_bsr(block) if block else dense.to_sparse_csr()).requires_grad_()
    x = torch.randn(3, 8, device=gpu, requires_grad=True)
    torch.autograd.grad(F.linear(x, w).sum(), (x, w))
    with never_waiting(gpu):
        by_x, by_w = torch.autograd.grad(F.linear(x, w).sum(), (x, w))
    close(by_x, dense.double().sum(0).expand(3, 8))
    close(by_w, dense64(x).sum(0) * stored_mask(w))


def test_autocast():
    w, x, bias = sd.wrap(weight()).requires_grad_(), torch.randn(5, 6, requires_grad=True), torch.randn(12)
    with torch.autocast("cpu"):
        result = F.linear(x, w, bias)
    close(result, F.linear(x.double(), dense64(w), bias.double()), torch.bfloat16)
    result.sum().backward()
    assert w.grad.dtype == x.grad.dtype == torch.float32


@pytest.mark.parametrize("kind", ["bsr", "csr"])
def test_compiled(kind, fresh_compiler):
    def layers(w, x, b):
        return (w @ (F.linear(x, w, b).relu() @ w).flatten(0, 1).t()).tanh()

    agree_compiled(layers, weight(kind), torch.randn(2, 3, 6), torch.randn(12))


def test_a_weight_that_is_pruned_inside_the_graph(fresh_compiler):
    w, x = dense64(weight()).float().requires_grad_(), torch.randn(5, 6, requires_grad=True)
    result = compiled(lambda w, x: F.linear(x, w.to_sparse_bsr((4, 3))))(w, x)
    close(result, x.double() @ w.double().t())
    result.sum().backward()
    close(x.grad, w.double().sum(0).expand(5, 6))
    close(w.grad, x.double().sum(0) * (w != 0))


def test_one_graph_serves_any_batch(fresh_compiler):
    w, bias = weight(), torch.randn(12)
    layer = compiled(lambda x: F.linear(x, w, bias).relu(), dynamic=True)
    for samples in (5, 7):
        x = torch.randn(samples, 6)
        close(layer(x), F.linear(x.double(), dense64(w), bias.double()).relu())
    assert fresh_compiler["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("by_column", [False, True])
def test_derivatives_of_any_order(by_column):
    shapes = [(4, 4, 3), (2, 6), (12,), (2, 12)]
    blocks, x, bias, p = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    for function, inputs in [
        (lambda *operands: block_linear.block_linear(ENTRIES, *operands, 12, by_column), (blocks, x, bias)),
        (lambda p, q: sampled_blocks.sampled_blocks(ENTRIES, p, q, 4, 3), (p, x)),
    ]:
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_transforms():
    w, x, bias = sd.wrap(weight(dtype=torch.float64)), torch.randn(3, 2, 6).double(), torch.randn(12).double()

    def loss(w, x, bias):
        return F.linear(x, w, bias).sin().sum()

    for transformed in [
        lambda w: func.vmap(func.grad(loss, 1), (None, 1, None))(w, x, bias),
        lambda w: func.vmap(lambda b: loss(w, x, b))(torch.stack([bias, -bias])),
        lambda w: func.jacfwd(lambda b: F.linear(x, w, b))(bias),
        lambda w: func.hessian(lambda x: loss(w, x, bias))(x[0]),
    ]:
        close(transformed(w), transformed(dense64(w)))
    each = [func.vmap(func.grad(loss), (None, 0, None))(a, x, bias) for a in (w, dense64(w))]
    close(each[0], each[1] * (dense64(w) != 0))


def test_mismatches_are_named():
    w, blocks, x = sd.wrap(weight()), torch.ones(4, 4, 3), torch.ones(2, 6)
    calls = [
        lambda: F.linear(torch.ones(2, 9), w),
        lambda: F.linear(x.double(), w),
        lambda: F.linear(x, w, torch.ones(11)),
        lambda: F.linear(x, w, torch.ones(12).double()),
        lambda: block_linear.block_linear(ENTRIES, blocks[1:], x, None, 12),
        lambda: block_linear.block_linear(ENTRIES, blocks, x[:, 1:], None, 12),
        lambda: block_linear.block_linear(ENTRIES, blocks, x[:, 3:], None, 12),
        lambda: block_linear.block_linear(ENTRIES, blocks, x, torch.ones(3), 12),
        lambda: sampled_blocks.sampled_blocks(ENTRIES, torch.ones(3, 12), x, 4, 3),
    ]
    assert_expected_inline(
        "\n".join(message_of((RuntimeError, IndexError), call) for call in calls),
        """\
linear: shapes (2, 9) and (6, 12) cannot be multiplied; the inner sizes are 9 and 6
linear: the operands have different dtypes, torch.float64 and torch.float32; convert one with to()
linear: shapes (11,) and (2, 12) do not broadcast; dimension 1 has sizes 11 and 12
linear: a torch.float64 tensor cannot be added to a torch.float32 product
block_linear: there are 3 blocks for 4 entries
block_linear: blocks of 4 x 3 do not tile a matrix of shape (12, 5)
column index 1 (entry 0) is out of range for a dimension of size 1
block_linear: 12 outputs on cpu cannot take a bias of shape (3,) on cpu
sampled_blocks: the columns of a (3, 12) tensor on cpu do not match those of a (2, 6) tensor on cpu""",
    )
