import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from support import (
    agree,
    close,
    dense64,
    dense_twin,
    every_float,
    every_kind,
    largest_allocation,
    same_gradients,
    sparse,
)

IDS = torch.tensor([3, 1, 3, 2, 2, 9, 0, 2, 3])


def table(**options):
    model = nn.Embedding(10, 4, sparse=True, **options)
    return sd.wrap(model), dense_twin(model)


@every_kind
@every_float
def test_sparse_into_dense(kind, dtype):
    a = sparse(5, 6, kind=kind, dtype=dtype)
    for x in (torch.randn(5, 6).to(dtype), torch.randn(6, 10).to(dtype).t()[::2]):
        expected, address = x.double() - 0.5 * dense64(a), x.data_ptr()
        assert x.sub_(sd.wrap(a), alpha=0.5) is x and x.data_ptr() == address
        close(x, expected, dtype)
    agree(lambda x, a: (x * 2).add_(a, alpha=3), torch.randn(5, 6).to(dtype), a)


def test_only_stored_rows_are_touched():
    x = torch.full((300_000, 4), -0.0)
    a = sd.wrap(torch.sparse_coo_tensor([[7, 7]], torch.ones(2, 4), x.shape))
    with largest_allocation() as found:
        x += a
    assert found[0] < 100_000 and x._version > 0
    assert x[7].tolist() == [2] * 4 and x.signbit().sum() == x.numel() - 4


def test_what_cannot_be_written_to_is_refused():
    a = sd.wrap(sparse(5, 6))
    with pytest.raises(ValueError, match="expanded tensor"):
        torch.zeros(6).expand(5, 6).add_(a)
    with pytest.raises(RuntimeError, match="leaf"):
        (leaf := torch.zeros(5, 6, requires_grad=True)).add_(a)
    assert not leaf.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_micro_batches_stay_bounded_and_exact(dtype):
    model, _ = table(dtype=dtype)
    for _ in range(600):
        model(torch.tensor([7] * 5 + [1])).sum().backward()
    assert sum(part.x.numel() for part in model.weight.grad._contents.pending.parts) == 8
    assert model.weight.grad.indices().tolist() == [[1, 7]]
    assert torch.equal(model.weight.grad.values()[:, 0], torch.tensor([600, 3000], dtype=dtype))


@pytest.mark.parametrize("order", ["sd", "ds", "sds", "sns", "ns", "sps", "szs", "spzs"])
def test_every_order_of_gradients(order):
    model, twin = table()
    for step, kind in enumerate(order):
        for m in (model, twin):
            if kind == "s":
                m(IDS[step:]).sin().sum().backward()
            elif kind == "d":
                m.weight.square().sum().backward()
            elif kind == "n":  # a native sparse gradient
                torch.embedding(m.weight.as_subclass(torch.Tensor), IDS[:2], sparse=m.sparse).sum().backward()
            elif kind == "p":
                m.weight.grad.mul_(2)
            else:
                m.zero_grad(set_to_none=False)
    same_gradients(model, twin)
    if "z" in order:
        assert model.weight.grad.indices().tolist() == [[0, 2, 3, 9]]


def test_hooks_see_and_may_replace_the_gradient():
    model, twin = table()
    seen = []
    for m in (model, twin):
        m.weight.register_hook(seen.append)
        m.weight.register_hook(lambda grad: grad * 2)
        m.weight.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(max=5) is None or None)
        m(IDS).sum().backward()
    same_gradients(model, twin)
    close(*seen)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_clipping(foreach, order):
    model, twin = table()
    norms = []
    for m in (model, twin):
        m(IDS).sin().sum().backward()
        with sd.strict():
            nn.utils.clip_grad_value_(m.parameters(), 1.2, foreach)
            norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.5, order, foreach=foreach))
    close(*norms)
    same_gradients(model, twin)
