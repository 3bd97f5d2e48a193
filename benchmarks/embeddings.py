"""A whole training step of embedding tables: lookup, backward and update, with new ids in each step."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sparse_dispatch as sd
from harness import OURS, Comparison, Workload

LEARNING_RATE, EPS = 0.05, 1e-6
STOCK, FBGEMM = "torch", "FBGEMM"


class Model(NamedTuple):
    optimizer: str = "Adagrad"
    dtype: torch.dtype = torch.float32
    bag: int = 20
    tables: int = 8
    rows: int = 500_000
    width: int = 64
    batch: int = 2048
    is_compiled: bool = True


class Trainer(NamedTuple):
    step: Callable[[Tensor], Any]
    weights: list[Tensor]


def id_batches(work: Model, device: torch.device, count: int) -> list[Tensor]:
    """Tables x ids. The row of rank r comes in proportion to 1 / r^1.05; ranks are shuffled over the rows."""
    torch.manual_seed(0)
    cumulative = (torch.arange(1, work.rows + 1, dtype=torch.float64) ** -1.05).cumsum(0)
    draws = torch.rand(count, work.tables, work.batch * work.bag, dtype=torch.float64) * cumulative[-1]
    return list(torch.randperm(work.rows)[torch.searchsorted(cumulative, draws)].to(device))


class Tables(nn.Module):
    def __init__(self, work: Model) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(work.rows, work.width, mode="sum", sparse=True, dtype=work.dtype)
            for _ in range(work.tables)
        )

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return torch.cat([bag(ids[i], offsets) for i, bag in enumerate(self.bags)], 1)


def _plain_model(work: Model, grad: Tensor, kind: Any, convert: Callable[[nn.Module], Any]) -> Trainer:
    model = Tables(work).to(grad.device)
    optimizer = kind(model.parameters(), lr=LEARNING_RATE, eps=EPS)
    run, offsets = convert(model), torch.arange(work.batch, device=grad.device) * work.bag

    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        run(ids, offsets).backward(grad)
        optimizer.step()

    return Trainer(step, [p.detach() for p in model.parameters()])


def _fbgemm(work: Model, grad: Tensor) -> Trainer:
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
        ComputeDevice,
        EmbeddingLocation,
        SplitTableBatchedEmbeddingBagsCodegen,
    )

    place = (EmbeddingLocation.HOST, ComputeDevice.CPU)
    if grad.is_cuda:
        place = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    kinds = {"Adagrad": EmbOptimType.EXACT_ADAGRAD, "RowwiseAdagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(work.rows, work.width, *place)] * work.tables,
        optimizer=kinds[work.optimizer],
        learning_rate=LEARNING_RATE,
        eps=EPS,
    )
    offsets = torch.arange(work.tables * work.batch + 1, device=grad.device) * work.bag
    return Trainer(
        lambda ids: tables(ids.flatten(), offsets).backward(grad), tables.split_embedding_weights()
    )


def trainers(work: Model, device: torch.device, with_peers: bool) -> dict[str, Trainer]:
    """All start from the same weights."""
    grad = torch.randn(work.batch, work.tables * work.width, device=device).to(work.dtype)
    convert = partial(sd.compile, fullgraph=True, dynamic=False) if work.is_compiled else sd.wrap
    made = {OURS: _plain_model(work, grad, getattr(sd.optim, work.optimizer), convert)}
    if with_peers:
        if stock := {"Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}.get(work.optimizer):
            made[STOCK] = _plain_model(work, grad, stock, lambda model: model)
        fbgemm_can = work.dtype == torch.float32 and work.optimizer != "Adam"  # it has neither on the CPU
        if fbgemm_can and importlib.util.find_spec("fbgemm_gpu"):
            made[FBGEMM] = _fbgemm(work, grad)
    for trainer in made.values():
        for table, original in zip(trainer.weights, made[OURS].weights, strict=True):
            table.copy_(original)
    return made


def make(work: Model, device: torch.device, scale: int, with_peers: bool) -> Workload:
    work = work._replace(batch=work.batch * scale)
    batches, made = id_batches(work, device, 64 // scale), trainers(work, device, with_peers)
    touched = batches[0][0].unique()
    before = made[OURS].weights[0][touched].double()

    def changes(name: str, _: None) -> list[Tensor]:
        if name == STOCK and work.dtype != torch.float32:
            return []  # it sums duplicates in half precision, so it times the step but gets it wrong
        for ids in batches[1:3]:
            made[name].step(ids)
        return [made[name].weights[0][touched] - before]

    state = {"Adagrad": 4 * work.width, "RowwiseAdagrad": 4, "Adam": 8 * work.width}[work.optimizer]
    row = work.width * work.dtype.itemsize
    moved = 2 * work.tables * (len(touched) * (row + state) + work.batch * row)
    steps = {name: partial(next, map(x.step, itertools.cycle(batches))) for name, x in made.items()}
    # Where a gradient is near eps, SparseAdam's place for eps moves a single step by up to its whole size.
    return Workload(steps, [batches[0], moved], changes, 0.5 if work.optimizer == "Adam" else 1e-2)


def comparisons(files: list[Path], device: torch.device) -> Iterator[Comparison]:
    yield Comparison("Tables, Adagrad", partial(make, Model(), device), 2.5)
    yield Comparison("Tables, Adagrad, eager", partial(make, Model(is_compiled=False), device))
    yield Comparison("Tables, Adagrad, bfloat16", partial(make, Model(dtype=torch.bfloat16), device))
    yield Comparison("Tables, Adagrad, one id a bag", partial(make, Model(bag=1), device))
    yield Comparison("Tables, Adam", partial(make, Model("Adam"), device))
    if importlib.util.find_spec("fbgemm_gpu"):  # its only peer
        yield Comparison("Tables, row-wise Adagrad", partial(make, Model("RowwiseAdagrad"), device))
