"""Small models, and new inputs for each of their steps."""

import torch
from torch import nn

NODES, EDGES, WIDTH = 7, 24, 4


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, adjacency, x):
        x = (adjacency @ (x @ self.first.weight) + self.first.bias).relu()
        return adjacency @ (x @ self.second.weight) + self.second.bias


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(9, WIDTH, mode="mean", sparse=True, padding_idx=2)
        self.rows = nn.Embedding(30, WIDTH, sparse=True)

    def forward(self, ids, offsets):
        return self.bags(ids, offsets) * self.rows(ids[:3])


def adjacency(device, layout=torch.sparse_csr):
    dense = torch.zeros(NODES * NODES).index_copy(
        0, torch.randperm(NODES * NODES)[:EDGES], torch.randn(EDGES)
    )
    return dense.view(NODES, NODES).to(device).to_sparse(layout=layout)


def gcn_inputs(device):
    return adjacency(device), torch.randn(NODES, WIDTH, device=device)


def table_inputs(device):
    return torch.randint(9, (20,), device=device), torch.tensor([0, 2, 2], device=device)
