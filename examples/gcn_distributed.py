"""Trains a two-layer GCN on a whole graph, such as PubMed, whose nodes are split among several processes.

    torchrun --standalone --nproc-per-node 2 examples/gcn_distributed.py [FILE]

The file is as for gcn.py. Without one, a graph of communities is generated.
"""

import argparse
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import sparse_dispatch as sd
from gcn import load, normalised_adjacency, normalised_features


class GCN(nn.Module):
    """It sees this rank's nodes only. The adjacency fetches what they need of the others."""

    def __init__(self, features: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Linear(features, hidden, bias=False),
            nn.Linear(hidden, classes, bias=False),
        )
        self.first_bias, self.second_bias = (
            nn.Parameter(torch.zeros(hidden)),
            nn.Parameter(torch.zeros(classes)),
        )

    def forward(self, adjacency: sd.distributed.ShardedMatrix, x: Tensor) -> Tensor:
        h = F.relu(adjacency @ self.first(F.dropout(x, 0.5, self.training)) + self.first_bias)
        return adjacency @ self.second(F.dropout(h, 0.5, self.training)) + self.second_bias


def generate(nodes: int = 3000, classes: int = 3, words: int = 10) -> dict[str, Tensor]:
    """Most of a node's edges, and a few of its words, belong to its class."""

    def mostly_own(owners: Tensor, choices: int, share: float) -> Tensor:
        drawn = torch.randint_like(owners, choices)
        return torch.where(torch.rand(len(owners)) < share, drawn - drawn % classes + owners % classes, drawn)

    ids, sources = torch.arange(nodes), torch.arange(nodes).repeat(3)
    edges = torch.stack([sources, mostly_own(sources, nodes, 0.8)])
    used = mostly_own(ids.repeat_interleave(words), 30 * classes, 0.3).view(nodes, words)
    x = torch.zeros(nodes, 30 * classes).scatter_(1, used, 1).to_sparse_csr()
    return {
        "edge_index": torch.cat([edges, edges.flip(0)], 1),
        "x_indptr": x.crow_indices(),
        "x_indices": x.col_indices(),
        "x_data": x.values(),
        "x_shape": torch.tensor(x.shape),
        "labels": ids % classes,
        "train_idx": ids[::20],
        "test_idx": ids[1::2],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--hidden", type=int, default=16)
    options = parser.parse_args()
    if options.epochs < 1 or not dist.is_torchelastic_launched():
        parser.error("start it with torchrun, and with at least 1 epoch")
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    say = print if rank == 0 else lambda *_: None
    torch.manual_seed(0)

    data = load(options.file) if options.file else generate()
    nodes = len(data["labels"])
    mine = slice(nodes * rank // ranks, nodes * (rank + 1) // ranks)
    rows = sd.wrap(normalised_adjacency(data["edge_index"], nodes))[mine]
    adjacency = sd.distributed.ShardedMatrix(rows, init_device_mesh("cpu", (ranks,)))
    x, labels = sd.wrap(normalised_features(data))[mine], data["labels"][mine]
    train, test = (torch.isin(torch.arange(nodes)[mine], data[key]) for key in ("train_idx", "test_idx"))
    say(f"{nodes:,} nodes, {data['edge_index'].size(1):,} edges, {ranks} ranks")

    model = DistributedDataParallel(GCN(x.size(1), options.hidden, int(data["labels"].max()) + 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    torch.manual_seed(rank)
    start = time.perf_counter()
    for epoch in range(1, options.epochs + 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(adjacency, x)[train], labels[train], reduction="sum") / len(
            data["train_idx"]
        )
        (loss * ranks).backward()  # DDP divides by the number of ranks
        optimizer.step()
        if epoch % 50 == 0:
            dist.all_reduce(total := loss.detach())
            say(f"epoch {epoch}: loss {total.item():.4f}")
    say(f"{1000 * (time.perf_counter() - start) / options.epochs:.1f} ms an epoch")

    with torch.no_grad():
        dist.all_reduce(right := (model.eval()(adjacency, x).argmax(1) == labels)[test].sum())
    say(f"test accuracy {right.item() / len(data['test_idx']):.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
