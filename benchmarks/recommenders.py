"""A DLRM with the sizes of Criteo's 26 tables, cut to 300,000 rows, and one id from each.

Run by itself, it prints how the time to compile grows with the number of tables.
"""

import copy
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache

import sparse_dispatch as sd
from harness import OURS, Comparison, Workload

MOST_ROWS = 300_000
ROWS = [3, 4, 10, 15, 18, 24, 27, 105, 305, 583, 633, 1460, 2173, 3194, 5652, 5683, 12517, 14992, 93145]
ROWS += [142572, 286181, *[MOST_ROWS] * 5]
OPTIONS: dict[str, Any] = {"lr": 0.01, "eps": 1e-4}
STOCK, FBGEMM = "torch", "FBGEMM"
HAS_FBGEMM = importlib.util.find_spec("fbgemm_gpu") is not None


class Tables(nn.Module):
    def __init__(self, width: int, rows: Sequence[int] = ROWS) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(n, width, mode="sum", sparse=True) for n in rows)
        for table in self.parameters():
            nn.init.normal_(table, std=0.03)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return torch.stack([bag(ids[i], offsets) for i, bag in enumerate(self.bags)], 1)


class FbgemmTables(nn.Module):
    """They update themselves in backward."""

    def __init__(self, tables: Tables, by_row: bool, batch: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        super().__init__()
        weights = [p.detach() for p in tables.parameters()]
        place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        if weights[0].is_cuda:
            place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
        self.batched = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(*w.shape, *place) for w in weights],
            optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD if by_row else ops.OptimType.EXACT_ADAGRAD,
            learning_rate=OPTIONS["lr"],
            eps=OPTIONS["eps"],
        )
        for own, given in zip(self.batched.split_embedding_weights(), weights, strict=True):
            own.copy_(given)
        self.offsets = torch.arange(len(weights) * batch + 1, device=weights[0].device)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.batched(ids.flatten(), self.offsets).unflatten(1, (len(ids), -1))


def _layers(*widths: int) -> list[nn.Module]:
    return [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]


class DLRM(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.tables: nn.Module = Tables(width)
        self.pairs = nn.Buffer(torch.triu_indices(len(ROWS) + 1, len(ROWS) + 1, 1))
        self.bottom = nn.Sequential(*_layers(13, 512, 256, 64, width))
        self.top = nn.Sequential(*_layers(width + self.pairs.size(1), 512, 256), nn.Linear(256, 1))

    def forward(self, numbers: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        first = self.bottom(numbers)
        features = torch.cat([first.unsqueeze(1), self.tables(ids, offsets)], 1)
        dots = features.bmm(features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([first, dots], 1)).flatten()


def id_batches(batch: int, device: torch.device, count: int = 16) -> list[Tensor]:
    """Tables x ids. The row of rank r comes in proportion to 1 / r^1.05; ranks are shuffled over the rows."""
    odds = [torch.arange(1.0, n + 1)[torch.randperm(n)] ** -1.05 for n in ROWS]
    draws = [x.multinomial(count * batch, replacement=True).view(count, batch) for x in odds]
    return list(torch.stack(draws, 1).to(device))


def _workload(steps: dict[str, Callable[[Tensor], Tensor]], batches: list[Tensor], moved: int) -> Workload:
    """Contenders are compared in a second step on the first batch, so that their updates count."""
    turns = {name: partial(next, map(step, itertools.cycle(batches))) for name, step in steps.items()}
    return Workload(turns, [batches[0], moved], lambda name, _: [steps[name](batches[0])], 1e-2)


def _bytes_of_rows(ids: Tensor, width: int) -> int:
    return sum(len(row.unique()) for row in ids) * width * 4


def tables(
    batch: int, width: int, kind: Any, convert: Any, device: torch.device, scale: int, with_peers: bool
) -> Workload:
    batch, model, by_row = batch * scale, Tables(width).to(device), kind is sd.optim.RowwiseAdagrad
    offsets, grad = torch.arange(batch, device=device), torch.randn(batch, len(ROWS), width, device=device)
    runs: dict[str, Any] = {}
    if with_peers and HAS_FBGEMM:
        runs[FBGEMM] = FbgemmTables(model, by_row, batch), None
    if with_peers and not by_row:
        runs[STOCK] = (stock := copy.deepcopy(model)), torch.optim.Adagrad(stock.parameters(), **OPTIONS)
    runs[OURS] = convert(model), kind(model.parameters(), **OPTIONS)

    def step(run: nn.Module, optimizer: Any, ids: Tensor) -> Tensor:
        if optimizer:
            optimizer.zero_grad()
        (pooled := run(ids, offsets)).backward(grad)
        if optimizer:
            optimizer.step()
        return pooled.detach()

    batches = id_batches(batch, device)
    moved = grad.nbytes + (2 if by_row else 4) * _bytes_of_rows(batches[0], width)
    return _workload({name: partial(step, *run) for name, run in runs.items()}, batches, moved)


def whole_model(batch: int, trains: bool, device: torch.device, scale: int, with_peers: bool) -> Workload:
    batch, model = batch * scale, DLRM().to(device)
    numbers, offsets = torch.randn(batch, 13, device=device), torch.arange(batch, device=device)
    labels, runs = torch.rand(batch, device=device).round(), dict[str, Any]()
    for name in (STOCK, FBGEMM)[: with_peers * (1 + HAS_FBGEMM)]:
        peer = copy.deepcopy(model)
        learned = [p for key, p in peer.named_parameters() if name == STOCK or not key.startswith("tables")]
        if name == FBGEMM:
            peer.tables = FbgemmTables(peer.tables, False, batch)
        runs[name] = peer, torch.optim.Adagrad(learned, **OPTIONS)
    runs[OURS] = sd.compile(model), sd.optim.Adagrad(model.parameters(), **OPTIONS)

    def train(run: nn.Module, optimizer: Any, ids: Tensor) -> Tensor:
        optimizer.zero_grad()
        (loss := F.binary_cross_entropy_with_logits(run(numbers, ids, offsets), labels)).backward()
        optimizer.step()
        return loss.detach()

    def serve(run: nn.Module, optimizer: Any, ids: Tensor) -> Tensor:
        with torch.no_grad():
            return run(numbers, ids, offsets)

    batches, dense = id_batches(batch, device), [*model.bottom.parameters(), *model.top.parameters()]
    moved = (4 if trains else 1) * (_bytes_of_rows(batches[0], 16) + sum(p.nbytes for p in dense))
    return _workload(
        {name: partial(train if trains else serve, *x) for name, x in runs.items()}, batches, moved
    )


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    adagrad = partial(tables, 2048, 64, sd.optim.Adagrad)
    yield Comparison(
        "26 tables, batch 128", partial(tables, 128, 16, sd.optim.Adagrad, sd.compile, device), 1
    )
    yield Comparison("26 tables, batch 2,048", partial(adagrad, sd.compile, device), 2)
    yield Comparison("26 tables, batch 2,048, eager", partial(adagrad, sd.wrap, device), 1)
    if HAS_FBGEMM:  # its only peer
        by_row = partial(tables, 2048, 64, sd.optim.RowwiseAdagrad, sd.compile, device)
        yield Comparison("26 tables, batch 2,048, row-wise Adagrad", by_row, 1.3)
    for batch in (128, 2048):
        yield Comparison(f"DLRM step, batch {batch:,}", partial(whole_model, batch, True, device), 1.15)
    yield Comparison("DLRM, one request", partial(whole_model, 1, False, device), 1)


def seconds_to_compile(count: int) -> float:
    """Of the processor, to the end of the first backward, with Inductor's caches empty."""
    model, ids = Tables(16, range(100, 100 + count)), torch.randint(100, (count, 32))
    torch.compiler.reset()
    with fresh_cache():
        start = time.process_time()
        sd.compile(model)(ids, torch.arange(32)).sum().backward()
        return time.process_time() - start


if __name__ == "__main__":
    seconds_to_compile(2)  # imports, and our kernels
    for tables_count in (26, 100, 200):
        seconds = seconds_to_compile(tables_count)
        print(f"{tables_count} tables: {seconds:.1f} s, {1000 * seconds / tables_count:.0f} ms for each")
