"""Masks whose density only a call tells."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import sparse_dispatch as sd
from dense_programs import agrees, leaf, products_in
from sparse_dispatch.lowering.cost import choices


@pytest.fixture
def decisions(monkeypatch):
    """Small products read their masks too. It lists what each reading led to."""
    monkeypatch.setattr("sparse_dispatch.lowering.cost.zeros.LEAST_MASKED_FLOPS", 0)
    made = []
    with choices.listening(
        lambda choice, _: made.append(choice.chosen) if choice.question == "mask" else None
    ):
        yield made


def random_mask(*shape, share=0.05):
    return torch.rand(shape) < share


PRODUCTS = {
    "weights": lambda x, w, mask: F.linear(x, w * mask, w[:, 0]),
    "filled": lambda x, w, mask: x @ w.masked_fill(~mask, 0).T,
    "on the left": lambda x, w, mask: torch.where(mask, w, 0) @ x.T,
    "result": lambda x, w, mask: (x[:, :70].T @ x).masked_fill(mask.logical_not(), -3),
    "transposed result": lambda x, w, mask: (x.T @ x[:, :70]).T * mask,
    "later mask": lambda x, w, mask: (x[:, :70].T @ x) * (w > 1.7),
    "threshold": lambda x, w, mask: ((y := w.view(2, 35, 90)) * (y > 1.7)) @ x.T,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_masked_products(lowered, decisions, name):
    agrees(PRODUCTS[name], leaf(200, 90), leaf(70, 90), random_mask(70, 90))
    assert decisions == ["skipped"] and "masked_mm" in products_in(lowered)


def test_a_change_of_the_mask_is_noticed_by_any_route(lowered, decisions):
    layer, x = nn.Linear(90, 70).double(), leaf(200, 90)
    prune.random_unstructured(layer, "weight", 0.95)
    compiled, mask = sd.compile(lambda x, _: layer(x), fullgraph=True), layer.weight_mask.numpy()
    for new in (mask.copy(), mask[::-1] * 0.5, 1, 0):
        mask[...] = new
        agrees(lambda x, _: layer(x), x, layer.weight_orig, compiled=compiled)
    assert decisions == ["skipped", "skipped", "computed", "skipped"]
    assert products_in(lowered) == "masked_mm masked_mm masked_mm tile_mask"
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, None), layer(x))
    assert len(decisions) == 5


def test_dropout_relu_and_gates_are_no_masks(lowered, decisions):
    compiled = sd.compile(lambda x, y, w: F.dropout(((x * y) @ w).relu(), 0.5) @ w)
    compiled(leaf(200, 90), leaf(200, 90), leaf(90, 90))
    assert lowered.before == lowered.after


def test_a_gpu_does_not_read_masks(lowered, decisions, gpu):
    inputs = leaf(200, 90), leaf(70, 90), random_mask(70, 90)
    agrees(PRODUCTS["weights"], *(x.to(gpu) for x in inputs))
    assert not decisions and lowered.before == lowered.after


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def window(queries, keys):
    """Its fourth row is empty."""
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    return (distance.abs() < 25) & (torch.arange(queries) != 3)[:, None]


MASKS = {
    "window": lambda: window(75, 210),
    "for each head": lambda: random_mask(2, 4, 75, 210, share=0.02),
    "padding": lambda: (torch.arange(210) < torch.tensor([[60], [0]]))[:, None, None],
    "bias": lambda: torch.randn(4, 75, 210).double().masked_fill(~window(75, 210), -torch.inf)[None],
    "lowest number": lambda: torch.zeros(75, 210).double().masked_fill(~window(75, 210), torch.finfo().min),
}


@pytest.mark.parametrize("name", MASKS)
def test_attention(lowered, decisions, name):
    q, k, v = leaf(2, 75, 4, 20).transpose(1, 2), leaf(2, 2, 210, 20), leaf(2, 2, 210, 20)
    agrees(attend, q, k, v, MASKS[name]())
    assert decisions == ["skipped"]
    assert products_in(lowered) == "masked_attention masked_attention_backward tile_mask"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_attention_in_less_precision(lowered, decisions, dtype):
    inputs, mask = [leaf(1, 2, 400, 64, dtype=dtype) for _ in range(3)], window(400, 400)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = sd.compile(attend)(*inputs, mask), attend(*wide, mask)
    results = [(out, *torch.autograd.grad(out.sum(), x)) for out, x in ((actual, inputs), (expected, wide))]
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 8 * torch.finfo(dtype).eps * exact.norm()
    assert decisions == ["skipped"]


def test_one_graph_serves_every_density_and_length(fresh_compiler, decisions):
    compiled = sd.compile(attend, fullgraph=True)
    for length, is_sparse in (200, True), (200, False), (170, True), (333, True), (333, False):
        mask = window(length, length) if is_sparse else random_mask(length, length, share=0.9)
        with torch._inductor.config.patch(force_disable_caches=True):
            agrees(attend, *(leaf(1, 2, length, 20) for _ in range(3)), mask, compiled=compiled)
    assert decisions == ["skipped", "computed", "skipped", "skipped", "computed"]
    assert fresh_compiler["stats"]["unique_graphs"] == 2


def test_explain_tells_the_density(fresh_compiler, decisions):
    report = sd.explain(attend, *(leaf(1, 2, 320, 20) for _ in range(3)), window(320, 320), backward=True)
    assert "zeros of a mask: skipped; 19% of the work is left" in " ".join(str(report).split())
