"""Trains a DLRM-style rating model (Naumov et al., 2019) with sparse gradients, beside stock PyTorch.

The data is MovieLens, or a CSV file whose last column is the rating and whose other columns are categories.
"""

import argparse
import copy
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import movielens
import sparse_dispatch as sd


class DLRM(nn.Module):
    """Plain PyTorch: a table for each column, the dot product of each pair, and a small network on top."""

    def __init__(self, sizes: list[int], width: int = 16) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(size, width, mode="sum", sparse=True) for size in sizes)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.05)
        self.pairs = nn.Buffer(torch.triu_indices(len(sizes), len(sizes), 1))
        self.top = nn.Sequential(
            nn.Linear(len(sizes) * width + self.pairs.size(1), 64), nn.SiLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(ids[:, i : i + 1]) for i, table in enumerate(self.tables)], 1).float()
        dots = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([vectors.flatten(1), dots], 1)).squeeze(1)


class Run(NamedTuple):
    losses: list[float]
    test_error: float
    ms: float


def load(path: Path | None) -> tuple[Tensor, Tensor]:
    """Samples x columns of ids that start at 0, and the ratings."""
    if path is None:
        table = movielens.ratings()[["userId", "movieId", "year", "genres", "rating"]]
    else:
        import pandas

        try:
            table = pandas.read_csv(path)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot read {path} as a CSV file: {error}")
    *columns, target = table.columns
    if not columns or len(table) < 10 or table[target].dtype.kind not in "if" or table[target].isna().any():
        sys.exit(f"{path} needs at least 10 lines, each with categories and then a number")
    ids = [torch.tensor(table[column].factorize(use_na_sentinel=False)[0]) for column in columns]
    return torch.stack(ids, 1), torch.tensor(table[target].to_numpy(), dtype=torch.float32)


def train(model: nn.Module, kind: Any, ids: Tensor, ratings: Tensor, batches: Tensor, test: Tensor) -> Run:
    optimizer = kind(model.parameters(), lr=0.02, initial_accumulator_value=1e-4)
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.mse_loss(model(ids[batch]), ratings[batch])
        loss.backward()
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
        losses.append(loss.item())
    with torch.no_grad():
        error = F.mse_loss(model.forward(ids[test]), ratings[test]).sqrt().item()
    return Run(losses, error, statistics.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=1024)
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    torch.manual_seed(0)

    ids, ratings = load(options.file)
    test, training = torch.randperm(len(ids)).tensor_split([len(ids) // 10])
    ratings = ratings - ratings[training].mean()
    data = ids, ratings, training[torch.randint(len(training), (options.steps, options.batch))], test
    initial = DLRM((ids.amax(0) + 1).tolist())

    runs = {"stock PyTorch": train(copy.deepcopy(initial), torch.optim.Adagrad, *data)}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        model = copy.deepcopy(initial)
        model.tables.to(dtype)
        model.compile(backend="sparse_dispatch", fullgraph=True)
        with sd.strict():
            runs[str(dtype).removeprefix("torch.")] = train(model, sd.optim.Adagrad, *data)

    def line(label: str, cells: Any, form: str) -> None:
        print(f"{label:16}" + "".join(f"{cell:>15{form}}" for cell in cells))

    line("", runs, "")
    for step in sorted({*range(0, options.steps, 50), options.steps - 1}):
        line(f"loss, step {step + 1}", (run.losses[step] for run in runs.values()), ".4f")
    line("test RMSE", (run.test_error for run in runs.values()), ".4f")
    line("step, ms", (run.ms for run in runs.values()), ".2f")
    print(f"Always guessing the mean has a test RMSE of {ratings[test].square().mean().sqrt():.4f}.")


if __name__ == "__main__":
    main()
