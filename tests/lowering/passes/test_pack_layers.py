import copy

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from support import close, compiled, dense64, sparse


def activations(lowered):
    return [node.args[5] for node in lowered.nodes if "packed_linear" in str(node.target)]


@torch.no_grad()
def check(function, *shape, kind="csr", **options):
    w, bias = sd.wrap(sparse(12, 8, kind=kind)), torch.randn(12)
    x = torch.randn(*shape, 8)
    results = compiled(function, **options)(w, x, bias), function(dense64(w), x.double(), bias.double())
    for result, expected in zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True):
        close(result, expected)


def test_an_activation_goes_into_the_kernel(lowered):
    check(lambda w, x, b: F.gelu(F.linear(x, w, b)), 2, 3)
    assert_expected_inline(
        lowered.after[0],
        """\
view = aten.view(arg2_1, [arg1_1, 1, 1])
view_1 = aten.view(arg0_1, [6, 8])
pack_pattern_default = sparse_dispatch.pack_pattern(arg3_1, arg4_1, 12, 8)
packed_linear_default = sparse_dispatch.packed_linear(pack_pattern_default, view, view_1, arg5_1, 12, 't0 = mul(acc, 0.5); t1 = mul(acc, 0.7071067811865476); t2 = erf(t1); t3 = add(t2, 1.0); t4 = mul(t0, t3); return t4')
view_2 = aten.view(packed_linear_default, [2, 3, 12])
return (view_2,)""",
    )


@pytest.mark.parametrize(
    "after", [lambda y: (y, y.relu()), lambda y: y * y.sum(), lambda y: y > 0, lambda y: y.t().relu()]
)
def test_what_is_no_activation_stays_outside(after, lowered):
    check(lambda w, x, b: after(F.linear(x, w, b)), 3)
    assert activations(lowered) == ["return acc"]


def test_an_activation_ends_before_another_operand(lowered):
    check(lambda w, x, b: F.linear(x, w, b).relu() * b, 3, dynamic=True)
    assert activations(lowered) == ["t0 = relu(acc); return t0"]


@pytest.mark.parametrize("kind", ["messy_csr", "csc", "bsr"])
def test_only_compressed_outputs_are_packed(kind, lowered):
    check(lambda w, x, b: F.linear(x, w, b), kind=kind)
    assert len(activations(lowered)) == (kind == "messy_csr")


@torch.no_grad()
@pytest.mark.parametrize("block", [None, (8, 4)], ids=str)
def test_a_gpu_takes_the_activation(block, gpu, lowered):
    dense, x = torch.randn(16, 8, device=gpu).tril(-8), torch.randn(2, 3, 8, device=gpu)
    w = sd.wrap(dense.to_sparse_bsr(block) if block else dense.to_sparse_csr())
    close(compiled(lambda w, x: F.gelu(F.linear(x, w)))(w, x), F.gelu(x.double() @ dense.double().t()))
    assert "fused_block_linear" in lowered.after[0] and "aten.erf" not in lowered.after[0]


def test_through_inductor(fresh_compiler):
    """Writes, checkpoints and training all reach the next call, as nothing packed holds a value."""

    def pruned():
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 32))
        for layer in model[::2]:
            layer.weight.data *= torch.rand(layer.weight.shape) < 0.4
        return model

    model = sd.sparsify(pruned())
    call, twin = sd.compile(model, fullgraph=True), pruned().double()
    for change in [
        lambda: None,
        lambda: model[0].weight.values().data.mul_(2),
        lambda: model.load_state_dict(pruned().state_dict()),
        lambda: model[2].weight.col_indices().numpy().fill(3),
    ]:
        change()
        twin.load_state_dict(copy.deepcopy(model.state_dict()))
        for rows in (1, 1, 5, 70):
            with torch.no_grad():
                expected = twin((x := torch.randn(rows, 16)).double())
                close(call(x), expected)
                close(model(x), expected)
