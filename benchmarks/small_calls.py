"""Small calls, calls that touch a small part of a large matrix, and a model on small batches, on the CPU."""

import itertools
import operator
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric import nn as layers

import sparse_dispatch as sd
from graphs import as_torch, narrow, power_law
from harness import OURS, Comparison, Workload

TORCH, SCIPY = "torch", "SciPy"
CPU = torch.device("cpu")


def _product(a: Any, x: Tensor) -> Workload:
    native = as_torch(a := narrow(a), torch.int32, CPU)
    pairs = {OURS: (sd.wrap(native), x), TORCH: (native, x), SCIPY: (a, x.numpy())}
    return Workload({name: partial(operator.matmul, *pair) for name, pair in pairs.items()}, [native, x])


def _small_product(scale: int, _: bool) -> Workload:
    return _product(a := power_law(2700 * scale, 13_000 * scale), torch.randn(a.shape[1], 16))


def _stencil(scale: int, _: bool) -> Workload:
    side = round(200 * scale**0.5)
    second_difference = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return _product(scipy.sparse.kronsum(second_difference, second_difference), torch.randn(side**2).double())


def _with_backward(scale: int, _: bool) -> Workload:
    native = as_torch(power_law(2700 * scale, 13_000 * scale), torch.int32, CPU)
    x, grad = torch.randn(len(native), 16, requires_grad=True), torch.randn(len(native), 16)
    forms = {OURS: sd.wrap(native), TORCH: native}
    return Workload(
        {name: lambda a=a: torch.autograd.grad(a @ x, x, grad) for name, a in forms.items()},
        [native, x, grad],
    )


def documents(count: int, words: int, length: int) -> scipy.sparse.csr_array:
    """With frequencies of words that follow a power law."""
    random, weights = np.random.default_rng(count), np.arange(1, words + 1) ** -0.7
    ids = np.random.default_rng(0).permutation(words)[
        random.choice(words, count * length, p=weights / weights.sum())
    ]
    values = random.random(len(ids), np.float32)
    return narrow(scipy.sparse.coo_array((values, (np.arange(count).repeat(length), ids)), (count, words)))


def _query(scale: int, _: bool) -> Workload:
    index, query = narrow(documents(100_000 * scale, 30_000, 60).T), documents(1, 30_000, 12)
    wrapped_index, wrapped_query = sd.wrap(index), sd.wrap(query)
    contenders = {
        OURS: lambda: (wrapped_query @ wrapped_index).to_dense(),
        SCIPY: lambda: (query @ index).toarray(),
    }
    return Workload(contenders, [8 * int(np.diff(index.indptr)[query.indices].sum())])


def _regression(scale: int, _: bool) -> Workload:
    rows, words, batch, rate = 200_000 * scale, 1 << 20, 256, 0.1
    a, labels, picks = documents(rows, words, 40), torch.rand(rows).round(), torch.randint(rows, (32, batch))
    wrapped, array, weight = sd.wrap(a), np.zeros(words, np.float32), torch.zeros(words, requires_grad=True)
    optimizer = sd.optim.SGD([weight], rate)

    def ours(batches: Iterator[Tensor]) -> Tensor:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(wrapped[ids := next(batches)] @ weight, labels[ids]).backward()
        optimizer.step()
        return weight

    def by_hand(batches: Iterator[np.ndarray]) -> np.ndarray:
        x = a[ids := next(batches)]
        errors = 1 / (1 + np.exp(-(x @ array))) - labels.numpy()[ids]
        return np.subtract(array, x.T @ (errors * (rate / batch)), out=array)

    contenders = {
        OURS: partial(ours, itertools.cycle(picks)),
        SCIPY: partial(by_hand, itertools.cycle(picks.numpy())),
    }
    return Workload(contenders, [8 * 40 * batch, weight])


class _Isomorphism(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.elements, self.readout = nn.Embedding(20, width), nn.Linear(width, 1)
        updates = [
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(3)
        ]
        self.layers = nn.ModuleList(map(layers.GINConv, updates))

    def forward(self, elements: Tensor, bonds: Tensor, molecules: Tensor) -> Tensor:
        x = self.elements(elements)
        for layer in self.layers:
            x = layer(x, bonds).relu()
        return self.readout(layers.global_mean_pool(x, molecules))


def _batch_of_trees(count: int) -> tuple[Tensor, Tensor, Tensor]:
    sizes = torch.randint(10, 38, (count,))
    molecules = torch.repeat_interleave(sizes)
    atoms, firsts = torch.arange(len(molecules)), (sizes.cumsum(0) - sizes)[molecules]
    parents = firsts + (torch.rand(len(atoms)) * (atoms - firsts)).long()
    bonds = torch.stack([atoms, parents])[:, atoms > firsts]
    return torch.randint(20, atoms.shape), torch.cat([bonds, bonds.flip(0)], 1), molecules


def _molecules(scale: int, with_peers: bool) -> Workload:
    model, batches = _Isomorphism(), [_batch_of_trees(32 * scale) for _ in range(40)]
    models = {OURS: sd.compile(model)}
    if with_peers:
        models |= {"PyG": model, "PyG with Inductor": torch.compile(model)}

    def step(model: nn.Module, turns: Iterator[Any]) -> list[Tensor]:
        output = model(*next(turns))
        gradients = torch.autograd.grad(output.square().mean(), list(model.parameters()))
        return [output.detach(), torch.cat([grad.flatten() for grad in gradients])]

    contenders = {name: partial(step, m, itertools.cycle(batches)) for name, m in models.items()}
    for _, run in itertools.product(range(3), contenders.values()):  # so that the sizes become dynamic
        run()
    return Workload(contenders, [*batches[0], *model.parameters()])


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    if device == CPU:
        yield Comparison("13,000 entries @ width 16", _small_product, 1.2)
        yield Comparison("The same, with backward", _with_backward, 6)
        yield Comparison("A stencil of 40,000 rows @ vector, float64", _stencil, 1.2)
        yield Comparison("One query against 100,000 documents", _query, 1)
        yield Comparison("Logistic regression on 256 picked rows", _regression, 1)
        yield Comparison("GIN on batches of 32 molecules", _molecules, 1.2)
