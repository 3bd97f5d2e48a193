"""Inference with a package, against the backend in Python and against stock AOTInductor."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch_geometric import nn as layers

import sparse_dispatch as sd
from harness import OURS, Comparison, Workload

NODES, EDGES, WIDTH, TABLES = 30_000, 450_000, 64, 26
Model = tuple[nn.Module, tuple[Tensor, ...], Any]  # with its inputs and their dynamic shapes


def _on_graph(layer: nn.Module, scale: int) -> Model:
    inputs = torch.randn(scale * NODES, WIDTH), torch.randint(scale * NODES, (2, scale * EDGES))
    return layer, inputs, ({0: Dim("nodes")}, {1: Dim("edges")})


def _gat(scale: int) -> Model:
    return _on_graph(layers.GATConv(WIDTH, 16, heads=4), scale)


def _edge_network(scale: int) -> Model:
    mlp = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
    return _on_graph(layers.EdgeConv(mlp, aggr="sum"), scale)


class _Gcn(nn.Module):
    def __init__(self, adjacency: Tensor) -> None:
        super().__init__()
        self.adjacency = nn.Buffer(adjacency)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 16)

    def forward(self, x: Tensor) -> Tensor:
        return self.adjacency @ self.second((self.adjacency @ self.first(x)).relu())


def _gcn(scale: int) -> Model:
    _, (x, edges), _ = _on_graph(nn.Identity(), scale)
    adjacency = torch.sparse_coo_tensor(edges, torch.rand(edges.size(1)), (len(x), len(x)))
    return sd.wrap(_Gcn(adjacency.coalesce().to_sparse_csr())), (x,), None


class _Dlrm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(50_000, 32, mode="sum", sparse=True) for _ in range(TABLES)
        )
        self.bottom = nn.Sequential(nn.Linear(13, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(32 * (TABLES + 1), 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.top(
            torch.cat([self.bottom(x), *(table(ids[n]) for n, table in enumerate(self.tables))], 1)
        )


def _dlrm(scale: int) -> Model:
    inputs, batch = (
        (torch.randn(scale * 2048, 13), torch.randint(50_000, (TABLES, scale * 2048, 4))),
        Dim("batch"),
    )
    return sd.wrap(_Dlrm()), inputs, ({0: batch}, {1: batch})


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(768, 3 * 768), nn.Linear(768, 768), nn.LayerNorm(768)
        self.mlp = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def _transformer(tokens: int, scale: int) -> Model:
    model = _Block()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= torch.rand_like(layer.weight) < 0.1
    sd.sparsify(model, report=False)
    return model, (torch.randn(1, scale * tokens, 768),), ({1: Dim("tokens")},) if tokens > 1 else None


MODELS: dict[str, Callable[[int], Model]] = {
    "GATConv": _gat,
    "GCN on a sparse buffer": _gcn,
    "EdgeConv": _edge_network,
    f"DLRM, {TABLES} tables": _dlrm,
    "pruned transformer block, 128 tokens": partial(_transformer, 128),
    "pruned transformer block, 1 token": partial(_transformer, 1),
}


def _loaded(write: Callable[..., str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return torch._inductor.aoti_load_package(write(f"{folder}/model.pt2"))


def _backend(model: nn.Module, inputs: Any, shapes: Any) -> tuple[str, Any]:
    return "the backend", torch.no_grad()(sd.compile(model))


def _stock(model: nn.Module, inputs: Any, shapes: Any) -> tuple[str, Any]:
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    return "AOTInductor", _loaded(
        lambda path: torch._inductor.aoti_compile_and_package(program, package_path=path)
    )


def _workload(
    make: Callable[[int], Model], peer: Any, device: torch.device, scale: int, with_peers: bool
) -> Workload:
    model, inputs, shapes = make(scale)
    model, inputs = model.eval().to(device), tuple(x.to(device) for x in inputs)
    runners = {OURS: _loaded(partial(sd.package, sd.export(model, inputs, dynamic_shapes=shapes)))}
    runners.update([peer(model, inputs, shapes)] if with_peers else [])
    return Workload({name: partial(run, *inputs) for name, run in runners.items()}, inputs)


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    yield Comparison("Package of GATConv, against stock", partial(_workload, _gat, _stock, device), 2.5)
    for name, make in MODELS.items():
        yield Comparison(f"Package of {name}", partial(_workload, make, _backend, device), 0.9)
