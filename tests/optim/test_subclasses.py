"""Parameters whose values are not at their address."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import sparse_dispatch as sd
from ranks import on_ranks
from support import close

SETTINGS = {
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.5, "lr_decay": 0.1},
    "RowwiseAdagrad": {"initial_accumulator_value": 0.5, "lr_decay": 0.1, "maximize": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
}


def optimizer_for(name, parameters, library=sd.optim):
    return getattr(library, name, getattr(sd.optim, name))(
        parameters, 0.1, weight_decay=0.1, **SETTINGS[name]
    )


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 3, 2)], ids=str)
def test_a_wrapper_beside_a_plain_parameter(name, shape):
    start = torch.randn(shape)
    wrapper = nn.Parameter(TwoTensor(start.clone(), start.clone()))
    plain, twin = nn.Parameter(start.clone()), nn.Parameter(start.double())
    ours, stock = optimizer_for(name, [wrapper, plain]), optimizer_for(name, [twin], torch.optim)
    for _ in range(3):
        grad = torch.randn(shape)
        wrapper.grad, plain.grad, twin.grad = TwoTensor(grad.clone(), grad.clone()), grad, grad.double()
        ours.step(), stock.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    for result in (wrapper.a, wrapper.b, plain):
        close(result, twin)


@pytest.mark.parametrize("name", SETTINGS)
def test_meta_parameters(name):
    p = nn.Parameter(torch.empty(5, 3, device="meta"))
    p.grad, optimizer = torch.empty_like(p), optimizer_for(name, [p])
    optimizer.step()
    assert any(x.is_meta for x in optimizer.state[p].values())


def test_a_wrapper_with_a_sparse_gradient():
    p = nn.Parameter(TwoTensor(torch.zeros(3, 2), torch.ones(3, 2)))
    p.grad = torch.tensor([[0.0, 0], [1, 2], [0, 0]]).to_sparse(1)
    sd.optim.SGD([p], lr=1).step()
    close(p.b, 1 - p.grad.to_dense())


def test_a_gradient_of_zeros_that_has_no_memory():
    p = nn.Parameter(torch.ones(3, 2))
    p.grad = torch._efficientzerotensor(3, 2)
    sd.optim.SGD([p], lr=1, weight_decay=0.5).step()
    close(p, torch.full((3, 2), 0.5))


def test_stochastic_rounding_is_refused():
    p = nn.Parameter(TwoTensor(torch.ones(2).half(), torch.ones(2).half()))
    p.grad = torch.ones_like(p)
    with pytest.raises(NotImplementedError, match="stochastic_rounding needs plain tensors, not a TwoTensor"):
        sd.optim.SGD([p], stochastic_rounding=True).step()


@on_ranks(2)
def test_fsdp(rank, size):
    from torch.distributed.fsdp import fully_shard

    for name in SETTINGS:
        twin, x = nn.Linear(4, 5), torch.randn(6, 4)
        model = fully_shard(copy.deepcopy(twin))
        for m, library in ((model, sd.optim), (twin, torch.optim)):
            optimizer = optimizer_for(name, m.parameters(), library)
            for _ in range(3):
                optimizer.zero_grad()
                m(x).sin().sum().backward()
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            close(p.full_tensor(), q)
