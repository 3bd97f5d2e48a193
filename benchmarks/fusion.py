"""Unchanged PyG layers, forward and backward, and the sparse softmax and SDDMM, in float32."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric import nn as layers

import sparse_dispatch as sd
from graphs import POWER_LAW, adjacency, as_torch, power_law
from harness import OURS, Comparison, Workload

WIDTH = 64
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "GATConv": lambda: layers.GATConv(WIDTH, 16, heads=4),
    "GCNConv": lambda: layers.GCNConv(WIDTH, WIDTH),
    "SAGEConv": lambda: layers.SAGEConv(WIDTH, WIDTH),
    "GATv2Conv": lambda: layers.GATv2Conv(WIDTH, 16, heads=4),
    "TransformerConv": lambda: layers.TransformerConv(WIDTH, 16, heads=4),
}
TARGETS = {"GATConv": 3, "GCNConv": 2, "SAGEConv": 2}


def _edge_list(source: Path | None, scale: int) -> tuple[int, Tensor]:
    """And the number of nodes. The generated edges are in no order."""
    if source is not POWER_LAW:
        data = np.load(source)
        return len(data["labels"]), torch.from_numpy(data["edge_index"])
    a = power_law(60_000 * scale, 975_000 * scale).tocoo()
    edges = torch.from_numpy(np.stack(a.coords)[:, a.row != a.col]).long()
    return a.shape[0], edges[:, torch.randperm(edges.size(1))[: 900_000 * scale]].contiguous()


def step(model: nn.Module, x: Tensor, edges: Iterator[Tensor], grad: Tensor) -> list[Tensor]:
    output = model(x, next(edges))
    return [output.detach(), *torch.autograd.grad(output, [x, *model.parameters()], grad)]


def _output_and_gradients(_: str, results: list[Tensor]) -> list[Tensor]:
    return [results[0], torch.cat([grad.flatten() for grad in results[1:]])]


def _layer(
    name: str, source: Path | None, new_edges: bool, device: torch.device, scale: int, with_peers: bool
) -> Workload:
    nodes, edges = _edge_list(source, scale)
    model, edges = LAYERS[name]().to(device), edges.to(device)
    x, grad = torch.randn(2, nodes, WIDTH, device=device).unbind()
    models = {OURS: torch.compile(model, backend="sparse_dispatch", fullgraph=True, dynamic=False)}
    if with_peers:
        models |= {"PyG": model, "PyG with Inductor": torch.compile(model, fullgraph=True)}
    # Each step copies other edges into the buffer, in more orders than any cache holds.
    orders = [edges[:, torch.randperm(edges.size(1))] for _ in range(12 * new_edges)]
    lists = {
        peer: map(edges.copy_, itertools.cycle(orders)) if orders else itertools.repeat(edges)
        for peer in models
    }
    x.requires_grad_()
    contenders = {peer: partial(step, m, x, lists[peer], grad) for peer, m in models.items()}
    return Workload(contenders, [edges, x, grad], _output_and_gradients)


def _operator(samples: bool, device: torch.device, scale: int, with_peers: bool) -> Workload:
    a = as_torch(adjacency(POWER_LAW, scale), torch.int64, device)
    if samples:
        p, q = dense = torch.randn(2, a.size(0), WIDTH, device=device).unbind()
        function = partial(torch.sparse.sampled_addmm, mat1=p, mat2=q.t(), beta=0)
    else:
        a, dense, function = a.to_sparse_coo(), (), partial(torch.sparse.softmax, dim=1)
    operands = {OURS: sd.wrap(a)} | ({"torch": a} if with_peers else {})
    return Workload({peer: lambda x=x: function(x).values() for peer, x in operands.items()}, [a, *dense])


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    for name in LAYERS:
        yield Comparison(
            f"{name}, power law", partial(_layer, name, POWER_LAW, False, device), TARGETS.get(name)
        )
    yield Comparison(
        "SAGEConv, power law, new edges", partial(_layer, "SAGEConv", POWER_LAW, True, device), 1
    )
    for source in (path for path in files if "edge_index" in np.load(path)):
        for name in TARGETS:
            yield Comparison(f"{name}, {source.stem}", partial(_layer, name, source, False, device))
    yield Comparison("Sparse softmax, power law", partial(_operator, False, device), 5)
    yield Comparison(f"SDDMM, power law, width {WIDTH}", partial(_operator, True, device), 1.5)
