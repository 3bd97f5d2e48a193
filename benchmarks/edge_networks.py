"""Unchanged graph models with matrix products on their edges, forward and backward, with no `fullgraph`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as layers
from torch_geometric.nn.models.schnet import InteractionBlock

import sparse_dispatch as sd
from harness import OURS, Comparison, Workload

NODES, EDGES, WIDTH, EDGE_WIDTH, RELATIONS = 20_000, 200_000, 64, 16, 8


def _mlp(first: int, *more: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(first, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), *more)


class _Mesh(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.on_edges, self.on_nodes = (_mlp(n * WIDTH, nn.LayerNorm(WIDTH)) for n in (3, 2))

    def forward(self, x: Tensor, edges: Tensor, features: Tensor) -> Tensor:
        source, target = edges
        messages = self.on_edges(torch.cat([x[target], x[source], features], 1))
        return x + self.on_nodes(torch.cat([x, torch.zeros_like(x).index_add(0, target, messages)], 1))


class _Checkpointed(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *arguments: Tensor) -> Any:
        return checkpoint(self.layer, *arguments, use_reentrant=False)


class _Forces(nn.Module):
    """Of a continuous-filter convolution. Inductor takes the gradient only as `torch.func.grad`."""

    def __init__(self) -> None:
        super().__init__()
        self.filter, self.mix = nn.Linear(EDGE_WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.centres = nn.Buffer(torch.linspace(0, 5, EDGE_WIDTH))

    def energy(self, positions: Tensor, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        distances = ((positions[target] - positions[source]).square().sum(1, keepdim=True) + 1e-6).sqrt()
        messages = x[source] * self.filter((-(distances - self.centres).square()).exp())
        return F.silu(self.mix(torch.zeros_like(x).index_add(0, target, messages))).sum()

    def forward(self, x: Tensor, edges: Tensor, positions: Tensor) -> Tensor:
        return torch.autograd.grad(self.energy(positions, x, edges), positions, create_graph=True)[0]

    def functional(self, x: Tensor, edges: Tensor, positions: Tensor) -> Tensor:
        return torch.func.grad(self.energy)(positions.detach(), x, edges)


def _pna() -> nn.Module:
    degrees = torch.poisson(torch.full([NODES], EDGES / NODES)).long().bincount()
    return layers.PNAConv(WIDTH, WIDTH, ["mean", "min", "max", "std"], ["identity", "amplification"], degrees)


def _features(_: int, edges: int) -> list[Tensor]:
    return [torch.randn(edges, EDGE_WIDTH)]


# The model, its arguments after the features and the edges, and the least speed-up.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int, int], list[Tensor]], float]] = {
    "EdgeConv": (
        lambda: layers.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.LeakyReLU(0.2))),
        lambda *_: [],
        15,
    ),
    "PNAConv": (_pna, lambda *_: [], 4),
    "CGConv": (lambda: layers.CGConv(WIDTH, EDGE_WIDTH), _features, 3),
    "MeshGraphNets block": (_Mesh, lambda _, edges: [torch.randn(edges, WIDTH, requires_grad=True)], 2.5),
    "SchNet block": (
        lambda: InteractionBlock(WIDTH, 32, WIDTH, 5.0),
        lambda _, edges: [5 * torch.rand(edges), torch.rand(edges, 32)],
        2.5,
    ),
    "GINEConv": (lambda: layers.GINEConv(_mlp(WIDTH), edge_dim=EDGE_WIDTH), _features, 4),
    "GATv2Conv with edge features": (
        lambda: layers.GATv2Conv(WIDTH, 16, heads=4, edge_dim=EDGE_WIDTH),
        _features,
        4,
    ),
    "TransformerConv with edge features": (
        lambda: layers.TransformerConv(WIDTH, 16, heads=4, edge_dim=EDGE_WIDTH),
        _features,
        4,
    ),
    "RGCNConv": (
        lambda: layers.RGCNConv(WIDTH, WIDTH, RELATIONS),
        lambda _, edges: [torch.randint(RELATIONS, (edges,))],
        2,
    ),
    "Checkpointed GATConv": (lambda: _Checkpointed(layers.GATConv(WIDTH, 16, heads=4)), lambda *_: [], 4),
    "Forces of a potential": (_Forces, lambda nodes, _: [torch.randn(nodes, 3, requires_grad=True)], 2),
}


def _edges(nodes: int, count: int) -> Tensor:
    """Sources and targets are drawn apart, with mildly skewed degrees."""
    random, weights = np.random.default_rng(0), np.arange(1, nodes + 1) ** -0.4
    ends = [random.permutation(nodes)[random.choice(nodes, count, p=weights / weights.sum())] for _ in "ij"]
    return torch.from_numpy(np.stack(ends))


def _workload(name: str, device: torch.device, scale: int, with_peers: bool) -> Workload:
    make, more_arguments, _ = MODELS[name]
    nodes, edges, model = NODES * scale, EDGES * scale, make().to(device)
    x = torch.randn(nodes, WIDTH, requires_grad=True)
    arguments = [t.to(device) for t in (x, _edges(nodes, edges), *more_arguments(nodes, edges))]
    forms = {OURS: sd.compile(model)}
    if with_peers:
        forms |= {"eager": model, "Inductor": torch.compile(getattr(model, "functional", model))}
    is_functional = hasattr(model, "functional")
    leaves = [t for t in (*arguments[: 1 if is_functional else None], *model.parameters()) if t.requires_grad]

    def step(form: Callable[..., Tensor]) -> list[Tensor]:
        output = form(*arguments)
        return [output.detach(), *torch.autograd.grad(output.square().mean(), leaves, materialize_grads=True)]

    def comparable(_: str, results: list[Tensor]) -> list[Tensor]:
        return [results[0], torch.cat([grad.flatten() for grad in results[1:]])]

    return Workload({peer: partial(step, form) for peer, form in forms.items()}, arguments, comparable)


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    for name, (*_, target) in MODELS.items():
        yield Comparison(name, partial(_workload, name, device), target)
