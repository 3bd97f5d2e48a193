"""Training on forces: a loss on a gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparse_dispatch as sd
from lowered import without_inductor
from support import close, message_of

ATOMS, PAIRS, WIDTH = 12, 90, 16


@pytest.fixture
def lowered(fresh_compiler):
    with without_inductor() as found:
        yield found


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.atoms, self.filter = nn.Parameter(torch.randn(ATOMS, WIDTH)), nn.Linear(10, WIDTH)
        first = torch.randint(ATOMS, (PAIRS,))
        self.pairs = torch.stack([first, (first + torch.randint(1, ATOMS, (PAIRS,))) % ATOMS])
        self.double()

    def forward(self, positions):
        i, j = self.pairs
        distances = (positions[i] - positions[j]).norm(dim=1, keepdim=True)
        messages = self.atoms[j] * self.filter((-((distances - torch.linspace(0, 3, 10)) ** 2)).exp())
        return F.silu(torch.zeros_like(self.atoms).index_add(0, i, messages)).sum()


def positional(model, at):
    return (energy := model(at)), torch.autograd.grad(energy, at, create_graph=True)[0]


def by_keywords(model, at):
    energy = model(at)
    options = {
        "grad_outputs": [torch.ones_like(energy)],
        "create_graph": model.training,
        "allow_unused": True,
    }
    return energy, torch.autograd.grad(outputs=[energy], inputs=[at], **options)[0]


def check(form, model=None):
    model, positions = model or Potential(), torch.randn(ATOMS, 3, dtype=torch.float64)
    found = []
    for run in (sd.compile(form), form):
        energy, forces = run(model, positions.clone().requires_grad_())
        found.append(
            [energy, forces, *torch.autograd.grad(energy + forces.square().sum(), [*model.parameters()])]
        )
    for x, oracle in zip(*found, strict=True):
        close(x, oracle)


FORMS = {
    "positional": positional,
    "keywords": by_keywords,
    "own leaf": lambda model, at: positional(model, at.detach().requires_grad_()),
    "intermediate": lambda model, at: positional(model, at * 2),
}


@pytest.mark.parametrize("name", FORMS)
def test_forces_train_as_written_and_fused(lowered, name):
    check(FORMS[name])
    assert lowered.tiles and not lowered.wide_tensors(PAIRS, columns=10)


def test_through_inductor(fresh_compiler):
    check(positional)


def test_with_a_sparse_matrix_and_a_sparse_table(lowered):
    class Smoothed(Potential):
        def forward(self, positions):
            return super().forward(positions) + (a @ (positions * self.table(ids))).sin().sum()

    a, ids, model = torch.eye(ATOMS).double().roll(1, 0).to_sparse_csr(), torch.arange(ATOMS) % 3, Smoothed()
    model.table = nn.Embedding(5, 3, sparse=True).double()
    check(positional, model)


def test_forces_alone_with_fullgraph(lowered):
    def forces(at):
        return torch.autograd.grad(model(at), at)[0]

    model, positions = Potential(), torch.randn(ATOMS, 3).double().requires_grad_()
    close(sd.compile(forces, fullgraph=True)(positions), forces(positions))


def test_an_argument_that_depends_on_the_input_is_never_taken_for_a_constant(lowered):
    def slope(x, y):
        return torch.autograd.grad(outputs=(x * y).sum(), inputs=x, create_graph=True, allow_unused=True)[0]

    run, x = sd.compile(slope), torch.randn(3, requires_grad=True)
    for y in (torch.randn(3, requires_grad=True), x.sin()):
        close(run(x, y), slope(x, y))


def test_backward_still_breaks_the_graph_and_runs_hooks(lowered):
    x, seen = torch.randn(3, requires_grad=True), []
    x.register_hook(seen.append)
    sd.compile(lambda: x.sin().sum().backward())()
    close(*seen, x.cos())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


def broken(weight, at):
    h = (weight * at).sin()
    torch._dynamo.graph_break()
    energy = (h * at).sum()
    return energy, torch.autograd.grad(outputs=energy, inputs=at, create_graph=True, allow_unused=True)[0]


OUTSIDE = {
    "only the energy": lambda w, at: positional(sd.compile(lambda at: (w * at).sin().sum()), at),
    "a graph break": lambda w, at: sd.compile(broken)(w, at),
    "a Function": lambda w, at: sd.compile(positional)(lambda at: Cube.apply(w * at).sum(), at),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_double_backward_from_outside_shows_the_form_that_works(lowered, name):
    weight, at = (torch.randn(3, requires_grad=True) for _ in range(2))
    energy, forces = OUTSIDE[name](weight, at)
    message = message_of(RuntimeError, torch.autograd.grad, energy + forces.square().sum(), weight)
    assert "does not support double backward from outside" in message and "create_graph=True)[0]" in message
