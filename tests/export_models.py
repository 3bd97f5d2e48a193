"""Models for the tests of export, each with inputs of any size and the float64 computation to match."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import sparse_dispatch as sd

NODES, EDGES, BATCH = Dim("nodes"), Dim("edges"), Dim("batch")


class Case(NamedTuple):
    model: nn.Module
    inputs: Callable[[int], tuple]  # of about this size
    dynamic_shapes: Any
    operators: set[str]  # some that the program must call
    dense: nn.Module | None = None

    def expected(self, *inputs):
        dense = copy.deepcopy(self.dense or self.model).double()
        inputs = [x.to_dense() if sd.is_sparse(x) else x for x in inputs]
        with torch.no_grad():
            return dense(*(x.double() if x.is_floating_point() else x for x in inputs))


def matrix(rows, columns, density=0.2):
    return torch.randn(rows, columns) * (torch.rand(rows, columns) < density)


def arrays(a):
    if not sd.is_sparse(a):
        return a
    if a.layout == torch.sparse_coo:
        return a._indices(), a._values()
    if a.layout in (torch.sparse_csr, torch.sparse_bsr):
        return a.crow_indices(), a.col_indices(), a.values()
    return a.ccol_indices(), a.row_indices(), a.values()


def graph(nodes):
    return torch.randn(nodes, 16), torch.randint(nodes, (2, 7 * nodes))


def gat():
    from torch_geometric.nn import GATConv

    return Case(GATConv(16, 8, heads=2).eval(), graph, ({0: NODES}, {1: EDGES}), {"edge_program"})


class Gcn(nn.Module):
    def __init__(self, adjacency):
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.first, self.second = nn.Linear(16, 24), nn.Linear(24, 4)

    def forward(self, x, chosen):
        hidden = (self.adjacency @ self.first(x) + 1).relu()
        return (self.adjacency @ self.second(hidden))[chosen]


def gcn():
    dense = Gcn(matrix(50, 50, 0.1))
    model = copy.deepcopy(dense)
    model.adjacency = dense.adjacency.to_sparse_csr()

    def inputs(size):
        return torch.randn(50, 16), torch.randint(50, (size,))

    return Case(sd.wrap(model), inputs, {"chosen": {0: BATCH}}, {"segment_reduce"}, dense)


class EdgeNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.message = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 16), nn.Tanh())

    def forward(self, x, edges):
        source, target = edges
        return torch.zeros_like(x).index_add(0, target, self.message(torch.cat([x[source], x[target]], 1)))


def edge_network():
    return Case(EdgeNetwork(), graph, ({0: NODES}, {1: EDGES}), {"edge_tiles"})


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        modes = ("sum", "sum", "mean")
        self.bags = nn.ModuleList(nn.EmbeddingBag(100, 16, mode=mode, sparse=True) for mode in modes)
        self.users, self.top = nn.Embedding(100, 16, sparse=True), nn.Linear(16, 1)

    def forward(self, users, ids, offsets):
        pooled = torch.stack([bag(ids[n], offsets) for n, bag in enumerate(self.bags)], 1)
        features = torch.cat([self.users(users)[:, None], pooled], 1)
        return self.top((features @ features.mT).flatten(1))


def dlrm():
    def inputs(size):
        offsets = F.pad(torch.randint(3 * size, (size - 1,)).sort().values, (1, 0))
        return torch.randint(100, (size,)), torch.randint(100, (3, 3 * size)), offsets

    dense = Dlrm()
    shapes = {0: BATCH}, {1: Dim("ids")}, {0: BATCH}
    return Case(sd.wrap(copy.deepcopy(dense)), inputs, shapes, {"look_up"}, dense)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(64, 192), nn.Linear(64, 64), nn.LayerNorm(64)
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer():
    dense = Block().eval()
    for layer in dense.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= torch.rand_like(layer.weight) < 0.04
    model = copy.deepcopy(dense)
    sd.sparsify(model, report=False)

    def inputs(size):
        return (torch.randn(1 + size % 3, size, 64),)

    return Case(model, inputs, ({0: BATCH, 1: Dim("tokens")},), {"packed_linear"}, dense)


CASES = {case.__name__: case for case in (gat, gcn, edge_network, dlrm, transformer)}
