"""Later steps skip the work of the first, and must notice whatever changed in between."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import sparse_dispatch as sd
from sparse_dispatch.optim import _base
from support import close, message_of

SETTINGS = {"SGD": {"momentum": 0.9, "dampening": 0.2}, "Adagrad": {"lr_decay": 0.1}, "Adam": {}}


def parameters(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    values = [
        torch.randn(4, 4),
        torch.randn(()),
        torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    ]
    return [nn.Parameter(x.to(device, dtype)) for x in values]


def give_gradients(optimizer, seed):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    for group in optimizer.param_groups:
        for p in group["params"]:
            p.grad = torch.empty_like(p).copy_(torch.randn(p.shape))


def first(optimizer):
    return optimizer.param_groups[0]["params"][0]


def new_states(optimizer):
    state = optimizer.state[first(optimizer)]
    state.update({name: x * 2 for name, x in state.items()})


def new_parameter(optimizer):
    group = optimizer.param_groups[0]
    group["params"][0] = p = nn.Parameter(torch.ones_like(old := first(optimizer)))
    p.grad, optimizer.state[p] = old.grad, optimizer.state.pop(old)


CHANGES = {
    "nothing": lambda o: None,
    "options": lambda o: o.param_groups[0].update(lr=torch.tensor(0.5), weight_decay=0.1, maximize=True),
    "rule": lambda o: o.param_groups[0].update(momentum=0),
    "data": lambda o: setattr(first(o), "data", first(o).data * 2),
    "strides": lambda o: setattr(first(o), "data", first(o).data.t()),
    "no gradient": lambda o: setattr(first(o), "grad", None),
    "gradient's strides": lambda o: setattr(first(o), "grad", first(o).grad.t()),
    "negated gradient": lambda o: setattr(first(o), "grad", torch._neg_view(first(o).grad)),
    "states": new_states,
    "parameter": new_parameter,
    "loaded": lambda o: o.load_state_dict(copy.deepcopy(o.state_dict())),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_change_between_steps(name, change):
    results = []
    for library, dtype in ((sd.optim, torch.float32), (torch.optim, torch.float64)):
        optimizer = getattr(library, name)(parameters(dtype), lr=0.1, **SETTINGS[name])
        for step in range(5):
            give_gradients(optimizer, step)
            if step == 2:
                CHANGES[change](optimizer)
            optimizer.step()
        results.append(optimizer.param_groups[0]["params"])
    for p, q in zip(*results, strict=True):
        close(p, q)


@pytest.mark.parametrize("name", [*SETTINGS, "RowwiseAdagrad"])
def test_later_steps_are_prepared_and_count_as_writes(name):
    optimizer = getattr(sd.optim, name)(parameters()[:2] if name == "RowwiseAdagrad" else parameters())
    give_gradients(optimizer, 0)
    optimizer.step()
    loss = first(optimizer).square().sum()
    with mock.patch.object(_base, "Target", side_effect=AssertionError):
        optimizer.step()
    assert "modified by an inplace operation" in message_of(RuntimeError, loss.backward)
    pickle.loads(pickle.dumps(optimizer)).step()


def test_a_bad_gradient_or_state_changes_no_prepared_parameter():
    good, bad = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(4, 2))
    good.grad, optimizer = torch.ones(3), sd.optim.Adam([good, bad])
    optimizer.step()
    before, bad.grad = good.clone(), torch.sparse_coo_tensor([[1, 4]], torch.ones(2, 2), (4, 2))
    assert "out of range" in message_of(IndexError, optimizer.step)
    bad.grad, optimizer.state[good]["exp_avg"] = None, torch.zeros(2)
    assert "has shape (2,)" in message_of(ValueError, optimizer.step)
    assert torch.equal(good, before) and optimizer.state[good]["step"] == 1


def test_the_count_of_steps_outgrows_float32():
    optimizer = sd.optim.Adam(parameters())
    give_gradients(optimizer, 0)
    optimizer.step()
    optimizer.state[first(optimizer)]["step"].fill_(2**24 - 2)
    for _ in range(5):
        optimizer.step()
    assert optimizer.state[first(optimizer)]["step"].item() == 2**24 + 3


def test_hooks_and_the_profiler_see_prepared_steps():
    optimizer, seen = sd.optim.SGD(parameters()), []
    give_gradients(optimizer, 0)
    optimizer.step()
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *arguments: seen.append(arguments)):
            optimizer.step(closure=None)
    assert seen == [(optimizer, (optimizer,), {"closure": None})] * 4
    with torch.profiler.profile() as profile:
        optimizer.step(), optimizer.zero_grad()
    names = {"Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad", "sparse_dispatch::update_rows"}
    assert names <= {event.name for event in profile.events()}


def test_steps_inside_a_compiled_function(fresh_compiler):
    ours, stock = sd.optim.Adam(parameters()), torch.optim.Adam(parameters(torch.float64))

    def step(optimizer):
        optimizer.zero_grad()
        first(optimizer).sin().sum().backward()
        optimizer.step()

    for _ in range(3):
        torch.compile(step, backend="eager")(ours), step(stock)
    close(first(ours), first(stock))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("lr", "decay"), [(0.5, 0), (0.5, 0.5), (torch.inf, 0)])
def test_a_gradient_that_is_mostly_zeros(dtype, lr, decay):
    p = nn.Parameter(torch.randn(5 * 4096 + 7).to(dtype))
    p.grad = (torch.randn(p.shape) * (torch.rand(p.shape) < 0.01)).to(dtype)
    p.grad[4096:8192], p.grad[9000] = 1, torch.nan
    expected = p.double() - lr * (p.grad.double() + decay * p.double())
    sd.optim.SGD([p], lr=lr, weight_decay=decay).step()
    torch.testing.assert_close(p, expected.to(dtype), equal_nan=True)
