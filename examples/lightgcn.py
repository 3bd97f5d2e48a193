"""Trains a LightGCN recommender (He et al., 2020) on MovieLens through the backend, beside stock PyTorch."""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import movielens


class LightGCN(nn.Module):
    """Plain PyTorch on a native sparse tensor. Nodes are the users, then the films."""

    def __init__(self, adjacency: Tensor, width: int = 64, layers: int = 3) -> None:
        super().__init__()
        self.adjacency, self.layers = nn.Buffer(adjacency), layers
        self.table = nn.Parameter(torch.randn(len(adjacency), width) * 0.1)

    def embed(self) -> Tensor:
        total = layer = self.table
        for _ in range(self.layers):
            layer = self.adjacency @ layer
            total = total + layer
        return total / (self.layers + 1)

    def forward(self, triples: Tensor) -> Tensor:
        """The ranking loss of (user, film seen, random film) triples."""
        user, seen, other = F.embedding(triples, self.embed())
        penalty = F.embedding(triples, self.table).square().sum((0, 2))
        return (F.softplus((user * (other - seen)).sum(1)) + 5e-5 * penalty).mean()


def normalised_adjacency(pairs: Tensor, nodes: int) -> Tensor:
    ids = torch.cat([pairs, pairs.flip(0)], 1)
    scale = ids[0].bincount(minlength=nodes).rsqrt()
    return torch.sparse_coo_tensor(
        ids, scale[ids].prod(0), (nodes, nodes), check_invariants=True
    ).to_sparse_csr()


@torch.no_grad()
def recall(scores: Tensor, train: Tensor, test: Tensor, k: int = 20) -> float:
    """The share of each user's held-out films among the k best unseen ones; scores are users x nodes."""
    scores = scores.clone()
    scores[:, : len(scores)] = scores[train[0], train[1]] = -torch.inf
    held_out = torch.zeros_like(scores).index_put_((test[0], test[1]), torch.tensor(1.0))
    return (held_out.gather(1, scores.topk(k).indices).sum(1) / held_out.sum(1)).nanmean().item()


def timed_step(model: nn.Module, times: list[float]) -> Callable[[Tensor], float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)

    def step(triples: Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(triples)
        loss.backward()
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
        return float(loss.detach())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=2048)
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    torch.manual_seed(0)

    table = movielens.ratings()
    user, film = (torch.tensor(table[column].factorize()[0]) for column in ("userId", "movieId"))
    users = int(user.max()) + 1
    nodes = users + int(film.max()) + 1
    pairs = torch.stack([user, users + film])[:, torch.randperm(len(user))]
    test, train = pairs.tensor_split([len(user) // 5], 1)
    print(f"MovieLens: {users:,} users, {nodes - users:,} films, {train.size(1):,} training ratings")

    adjacency = normalised_adjacency(train, nodes)
    models = {"sparse_dispatch": LightGCN(adjacency), "stock PyTorch": LightGCN(adjacency)}
    ours, stock = models.values()
    stock.table.detach().copy_(ours.table.detach())
    ours.compile(backend="sparse_dispatch", fullgraph=True)  # the only line that differs

    times: dict[str, list[float]] = {name: [] for name in models}
    steps = [timed_step(model, times[name]) for name, model in models.items()]
    print("The first step compiles the model, which can take a minute.")
    for _ in (progress := trange(options.steps, desc="training both", unit="step")):
        seen = train[:, torch.randint(train.size(1), (options.batch,))]
        triples = torch.cat([seen, torch.randint(users, nodes, (1, options.batch))])
        losses = [step(triples) for step in steps]
        progress.set_postfix_str(f"loss {losses[0]:.4f}, stock {losses[1]:.4f}", refresh=False)

    print(f"\n{'':18}{'recall@20':>10}{'step, ms':>10}")
    for name, model in models.items():
        embedded = model.embed().detach()
        score = recall(embedded[:users] @ embedded.t(), train, test)
        print(f"{name:18}{score:10.4f}{statistics.median(times[name]):10.1f}")
    popularity = train[1].bincount(minlength=nodes).float().expand(users, -1)
    print(f"{'most popular':18}{recall(popularity, train, test):10.4f}")


if __name__ == "__main__":
    main()
