import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from sparse_dispatch._rules.layer_shortcuts import product_with_layer
from support import close, dense64, message_of, sparse


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_either_way_round(mode, shape):
    w, bias = sd.wrap(sparse(12, 8, kind="csr")).clone().requires_grad_(), torch.randn(12)
    with mode():
        x = torch.randn(*shape, 8)
        expected = F.linear(x.double(), dense64(w), bias.double())
        close(product_with_layer(x, w, bias, 0), expected)
        close(product_with_layer(x, w.t(), bias, 1), expected)
        close(torch.addmm(bias, x.view(-1, 8), w.t()), expected.view(-1, 12))
    assert F.linear(x.clone(), w, bias).requires_grad


@pytest.mark.parametrize("own", [False, True])
def test_every_change_is_seen(own):
    native, x = sparse(12, 8, kind="csr"), torch.randn(1, 8)
    w = sd.wrap(native).clone() if own else sd.wrap(native)
    for change in [
        lambda: None,
        lambda: w.values().numpy().fill(2),
        lambda: native.col_indices().numpy().fill(1),
        lambda: w.copy_(sd.wrap(sparse(12, 8, kind="csr"))),
        lambda: w.col_indices().numpy().fill(3),
        lambda: w.col_indices().numpy().fill(4),
    ]:
        change()
        close(F.linear(x, w), x.double() @ dense64(w).t())
    w.col_indices()[0] = 8
    assert "out of range" in message_of(IndexError, F.linear, x, w)


def test_it_leaves_the_rest_to_the_rule():
    w, x = sd.wrap(sparse(12, 8, kind="csr")).clone(), torch.randn(3, 8)
    for bias in (None, torch.ones(12)):  # so that a prepared call has to notice each difference
        assert product_with_layer(x, w, bias, 0) is not None
    for operands in [
        (x.double(), w, None, 0),
        (x[:, 1:], w, None, 0),
        (x, w, torch.ones(3, 12), 0),
        (x, w, torch.ones(12, requires_grad=True), 0),
        (x.to_sparse(), w, None, 0),
        (x, w.to_sparse_csc(), None, 0),
        (x, w.to_sparse_bsr((2, 2)), None, 0),
    ]:
        assert product_with_layer(*operands) is None
    with torch.autocast("cpu"):
        assert F.linear(x, w).dtype == torch.bfloat16
    other = torch.randn(8, 3).t()
    close(F.linear(other, w), other.double() @ dense64(w).t())
    close(torch.vmap(lambda x: F.linear(x, w))(x[None]), x.double()[None] @ dense64(w).t())
    assert F.linear(x, w.requires_grad_()).requires_grad
