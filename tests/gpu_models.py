"""Small models, and new inputs for each of their steps."""

import torch
import torch.nn.functional as F
from torch import nn

NODES, EDGES, WIDTH = 7, 24, 4


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, adjacency, x):
        x = (adjacency @ (x @ self.first.weight) + self.first.bias).relu()
        return adjacency @ (x @ self.second.weight) + self.second.bias


class GAT(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.left, self.right = (nn.Parameter(torch.randn(WIDTH, n) / 2) for n in (WIDTH, 2, 2))

    def forward(self, edges, x):
        (source, target), h = edges, (x @ self.weight).unflatten(1, (2, -1))
        scores = F.leaky_relu((x @ self.left)[source] + (x @ self.right)[target], 0.2)
        zeros, index = h.new_zeros(h.shape[:2]), target[:, None].expand_as(scores)
        peaks = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
        powers = (scores - peaks[target]).exp()
        shares = powers / zeros.index_add(0, target, powers)[target]
        return torch.zeros_like(h).index_add(0, target, shares[:, :, None] * h[source]).flatten(1)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(9, WIDTH, mode="mean", sparse=True, padding_idx=2)
        self.rows = nn.Embedding(30, WIDTH, sparse=True)

    def forward(self, ids, offsets):
        return self.bags(ids, offsets) * self.rows(ids[:3])


class Pruned(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.entries = nn.Linear(32, 32), nn.Linear(32, WIDTH)
        self.blocks.weight = nn.Parameter(self.blocks.weight.detach().tril(-16).to_sparse_bsr((16, 16)))
        self.entries.weight = nn.Parameter(self.entries.weight.detach().tril().to_sparse_csr())

    def forward(self, x):
        return self.entries(self.blocks(x).relu())


def adjacency(device, layout=torch.sparse_csr):
    dense = torch.zeros(NODES * NODES).index_copy(
        0, torch.randperm(NODES * NODES)[:EDGES], torch.randn(EDGES)
    )
    return dense.view(NODES, NODES).to(device).to_sparse(layout=layout)


def gcn_inputs(device):
    return adjacency(device), torch.randn(NODES, WIDTH, device=device)


def gat_inputs(device):
    return torch.randint(NODES, (2, EDGES), device=device), torch.randn(NODES, WIDTH, device=device)


def table_inputs(device):
    return torch.randint(9, (20,), device=device), torch.tensor([0, 2, 2], device=device)


def pruned_inputs(device):
    return (torch.randn(NODES, 32, device=device),)
