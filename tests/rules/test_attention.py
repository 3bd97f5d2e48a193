import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from support import (
    COO,
    agree,
    close,
    compiled,
    every_float,
    every_layout,
    in_layout,
    largest_allocation,
    message_of,
)

attend = F.scaled_dot_product_attention


def mask_of(*shape):
    """Its second row is empty."""
    mask = torch.rand(shape) < 0.5
    mask[..., 1:2, :] = False
    return mask


def by_hand(mask, q, k, v, scale=None):
    scores = (q @ k.mT * (scale or q.size(-1) ** -0.5)).masked_fill(~mask, -1e300)
    return (scores.softmax(-1) * mask) @ v


def check(mask, *inputs, layout=COO, run=lambda f: f, oracle=by_hand, **options):
    stored = in_layout(mask.to(inputs[0].device).to_sparse(), layout)
    function = run(lambda q, k, v: attend(q, k, v, stored, **options))
    return agree(function, *inputs, oracle=lambda *x: oracle(mask, *x), sparse_result=False)


def inputs(*batch, dtype=torch.float32, device="cpu", value_width=8):
    return [torch.randn(*batch, *shape).to(device, dtype) for shape in [(6, 8), (4, 8), (4, value_width)]]


@every_layout
def test_layouts(layout, device):
    assert not check(mask_of(6, 4), *inputs(2, 2, device=device), layout=layout)[:, :, 1].any()


@every_float
def test_dtypes(dtype, device):
    assert check(mask_of(6, 4), *inputs(dtype=dtype, device=device)).dtype == dtype


@pytest.mark.parametrize("shape", [(2, 2, 6, 4), (2, 1, 6, 4), (2, 6, 4), (2, 1, 1, 4), (6, 1), (4,)])
def test_masks_broadcast(shape):
    check(torch.rand(shape) < 0.6, *inputs(2, 2))


def test_options():
    mask, (q, k, v) = mask_of(6, 4), inputs(1, 4, value_width=3)
    check(mask, q, k, v, scale=0.3, oracle=lambda *x: by_hand(*x, 0.3))
    check(mask, q, k, v, is_causal=True, oracle=lambda mask, *x: by_hand(mask.tril(), *x))

    def grouped(mask, q, k, v):
        return by_hand(mask, q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))

    check(mask, q, k[:, :2], v[:, :2], enable_gqa=True, oracle=grouped)


def test_stored_false_duplicates_and_no_entries():
    ids, values = torch.tensor([[0, 0, 0, 1, 2], [1, 1, 2, 3, 0]]), torch.tensor([1, 1, 1, 0, 1]).bool()
    for count in (5, 0):
        mask = sd.wrap(torch.sparse_coo_tensor(ids[:, :count], values[:count], (6, 4)))
        agree(
            lambda *x, m=mask: attend(*x, m), *inputs(), oracle=lambda *x, m=mask: by_hand(m.to_dense(), *x)
        )


def test_dropout_drops_weights_and_backward_sees_the_same():
    mask, (q, k, _) = torch.rand(60, 40) < 0.5, (torch.randn(n, 8) for n in (60, 40, 40))
    v = torch.eye(40).requires_grad_()
    weights = attend(q, k, v, sd.wrap(mask.to_sparse()), dropout_p=0.25)
    assert 0.2 < (weights[mask] == 0).float().mean() < 0.3
    close(weights, by_hand(mask, q.double(), k.double(), v.double()) * (weights != 0) / 0.75)
    weights.backward(grad := torch.randn(60, 40))
    close(v.grad, weights.double().t() @ grad.double())


def test_second_derivatives_and_transforms():
    mask = mask_of(3, 3)
    stored, x = sd.wrap(mask.to_sparse_csr()), torch.randn(2, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: attend(x, x, x, stored), x, fast_mode=True)
    grad = torch.func.grad(lambda x: attend(x, x, x, stored).sin().sum())(x)
    close(grad, torch.autograd.grad(by_hand(mask, x, x, x).sin().sum(), x)[0])


def test_compiled(fresh_compiler):
    check(mask_of(6, 4), *inputs(2, 2), layout=torch.sparse_csr, run=compiled)


def test_nothing_has_entries_x_width():
    mask, x = sd.wrap((torch.rand(500, 500) < 0.2).to_sparse_csr()), torch.randn(500, 8, requires_grad=True)
    with largest_allocation() as largest:
        attend(x, x, x, mask).sum().backward()
    assert largest[0] <= mask._nnz() * 16


def test_a_float_mask_is_a_bias_on_every_position():
    bias, (q, k, v) = torch.randn(6, 4) * mask_of(6, 4), inputs()
    with pytest.warns(sd.FallbackWarning):
        close(attend(q, k, v, sd.wrap(bias.to_sparse())), attend(q, k, v, bias))


def test_bad_input():
    mask, (q, k, v) = sd.wrap(mask_of(6, 5).to_sparse()), inputs()
    assert "(6, 5)" in message_of(ValueError, attend, q, k, v, mask)
    assert "(6, 8), (4, 7), (4, 8) do not fit" in message_of(ValueError, attend, q, k[:, 1:], v, mask)
    assert "different dtypes" in message_of(ValueError, attend, q, k, v.double(), mask)
