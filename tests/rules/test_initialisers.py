import functools

import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from support import close, dense64, every_kind, needs_torchscript, sparse, stored_mask

INITIALISERS = [
    nn.init.uniform_,
    nn.init.normal_,
    nn.init.ones_,
    nn.init.zeros_,
    nn.init.xavier_uniform_,
    nn.init.xavier_normal_,
    nn.init.kaiming_uniform_,
    nn.init.kaiming_normal_,
    functools.partial(nn.init.kaiming_uniform_, mode="fan_out", a=2),
    functools.partial(nn.init.constant_, val=3),
    functools.partial(nn.init.sparse_, sparsity=0.5),
    functools.partial(nn.init.trunc_normal_, a=0.1, b=2),
    functools.partial(nn.init.trunc_normal_, a=-0.1, b=0.1),
    lambda w: w.data.exponential_(2),
    lambda w: w.data.bernoulli_(torch.full((40,), 0.25)),
]


@pytest.mark.parametrize("kind", ["csc", "bsr", "messy_coo"])
def test_the_distribution_is_the_dense_one_on_the_pattern(kind):
    native = sparse(90, 40, kind=kind)
    stored = stored_mask(native)
    for initialise in INITIALISERS:
        w, dense = nn.Parameter(sd.wrap(native.clone())), torch.empty(90, 40)
        with sd.strict():
            initialise(w), initialise(dense)
        assert w.layout == native.layout and w.is_leaf and torch.equal(stored_mask(w), stored)
        drawn, spread = dense64(w)[stored], dense.std().item()
        assert drawn.mean().item() == pytest.approx(dense.mean().item(), abs=0.15 * spread)
        assert drawn.std().item() == pytest.approx(spread, rel=0.15)


@every_kind
def test_eye_keeps_the_other_entries(kind):
    native = sparse(4, 6, kind=kind)
    w = nn.init.eye_(nn.Parameter(sd.wrap(native.clone())))
    close(w, torch.eye(4, 6))
    assert stored_mask(w)[stored_mask(native)].all()


def test_a_generator_repeats_its_numbers():
    a, b = (
        sd.wrap(torch.eye(5).to_sparse()).normal_(generator=torch.Generator().manual_seed(1)) for _ in "ab"
    )
    close(a, b)
    assert a.values().unique().numel() == 5


@needs_torchscript
def test_dense_tensors_are_initialised_as_before(fresh_compiler):
    def filled(x):
        return nn.init.ones_(x.clone()) + nn.init.zeros_(x.clone())

    sd.wrap(sparse(2, 2))
    for function in (
        filled,
        torch.jit.script(filled),
        torch.compile(filled, backend="eager", fullgraph=True),
    ):
        assert function(torch.randn(3)).tolist() == [1, 1, 1]
