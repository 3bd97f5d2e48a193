"""Trains a matrix factorisation with the BPR loss (Rendle et al., 2009) on several processes.

    torchrun --standalone --nproc-per-node 2 examples/gowalla_distributed.py [FILE] [--sharded]

The .npz file holds `shape` (users, items) and two CSR patterns: `train_indptr`, `train_indices`,
`test_indptr` and `test_indices`. Without a file, the check-ins are generated.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import sparse_dispatch as sd


class Factorisation(nn.Module):
    """With a mesh, each rank holds a part of each table; without, all of it."""

    def __init__(self, users: int, items: int, width: int, mesh: DeviceMesh | None) -> None:
        super().__init__()
        self.users, self.items = (
            sd.distributed.ShardedEmbedding(rows, width, mesh)
            if mesh
            else nn.Embedding(rows, width, sparse=True)
            for rows in (users, items)
        )
        for table in self.parameters():
            table.detach().mul_(0.05)

    def forward(self, users: Tensor, seen: Tensor, others: Tensor) -> Tensor:
        user, items = self.users(users), self.items(torch.stack([seen, others]))
        penalty = user.square().sum(1) + items.square().sum((0, 2))
        return (F.softplus((user * (items[1] - items[0])).sum(1)) + 1e-3 * penalty).mean()


def load(path: Path) -> tuple[list[int], Tensor, Tensor]:
    """The numbers of users and items, and the (user, item) pairs for training and for testing."""

    def pairs(offsets: np.ndarray, items: np.ndarray) -> Tensor:
        return torch.from_numpy(np.stack([np.arange(len(offsets) - 1).repeat(np.diff(offsets)), items]))

    try:
        with np.load(path) as file:
            train, test = (
                pairs(file[f"{part}_indptr"], file[f"{part}_indices"]) for part in ("train", "test")
            )
            return file["shape"].tolist(), train, test
    except (OSError, ValueError, TypeError, KeyError) as error:
        sys.exit(f"cannot read {path} as an .npz file of check-ins: {error}")


def generate(towns: int = 40, size: int = 100) -> tuple[list[int], Tensor, Tensor]:
    """People go to the places of their own town."""
    users = torch.randint(towns * size, (20 * towns * size,))
    pairs = torch.stack([users, users // size * size + torch.randint_like(users, size)]).unique(dim=1)
    is_held_out = torch.rand(pairs.size(1)) < 0.2
    return [towns * size] * 2, pairs[:, ~is_held_out], pairs[:, is_held_out]


@torch.no_grad()
def recall(model: Factorisation, shape: list[int], train: Tensor, test: Tensor, k: int = 20) -> float:
    """The share of each user's held-out items among the k best unseen ones. The ranks split the users."""
    mine = torch.arange(shape[0]).tensor_split(dist.get_world_size())[dist.get_rank()]
    users, items, totals = model.users(mine), model.items(torch.arange(shape[1])), torch.zeros(2)
    for ids, vectors in zip(mine.split(1024), users.split(1024), strict=True):
        seen, wanted = (pairs[:, (pairs[0] >= ids[0]) & (pairs[0] <= ids[-1])] for pairs in (train, test))
        scores = (vectors @ items.t()).index_put_((seen[0] - ids[0], seen[1]), torch.tensor(-torch.inf))
        row = wanted[0] - ids[0]
        hits = (scores.topk(k).indices[row] == wanted[1, :, None]).any(1)
        totals += torch.tensor([(hits / row.bincount()[row]).sum(), len(row.unique())])
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=4096, help="of all ranks together")
    parser.add_argument("--sharded", action="store_true", help="split the tables among the ranks")
    parser.add_argument("--load", type=Path, help="a checkpoint folder, from any number of ranks")
    parser.add_argument("--save", type=Path, help="a new folder for a checkpoint")
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun")
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.steps < 1 or options.batch < ranks:
        parser.error("--steps must be at least 1, and --batch at least the number of ranks")
    say = print if rank == 0 else lambda *_: None
    torch.manual_seed(0)

    shape, train, test = load(options.file) if options.file else generate()
    say(f"{shape[0]:,} users, {shape[1]:,} items, {train.size(1):,} check-ins, {ranks} ranks")
    model = Factorisation(*shape, 64, init_device_mesh("cpu", (ranks,)) if options.sharded else None)
    parallel = DistributedDataParallel(sd.wrap(model))
    optimizer = sd.optim.RowwiseAdagrad(parallel.parameters(), lr=0.1)
    if options.load:
        weights, state = get_state_dict(parallel, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=options.load)
        set_state_dict(parallel, optimizer, model_state_dict=weights, optim_state_dict=state)

    done, start = int(optimizer.state[model.users.weight]["step"]), time.perf_counter()
    for step in range(done + 1, done + options.steps + 1):
        torch.manual_seed(step)  # the ranks draw one batch, and each takes a part
        pairs = train[:, torch.randint(train.size(1), (options.batch,))]
        triples = torch.cat([pairs, torch.randint(shape[1], (1, options.batch))])
        optimizer.zero_grad()
        (loss := parallel(*triples.tensor_split(ranks, 1)[rank])).backward()
        optimizer.step()
        if step % 200 == 0:
            say(f"step {step}: loss {loss.item():.4f}")
    say(f"{1000 * (time.perf_counter() - start) / options.steps:.1f} ms a step")
    say(f"recall@20 {recall(model, shape, train, test):.4f}")

    if options.save:
        weights, state = get_state_dict(parallel, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
