"""A whole training step of embedding tables: lookup, backward and update, with new ids in each step."""

import gc
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import harness
import sparse_dispatch as sd

LEARNING_RATE, EPS = 0.05, 1e-6
STOCK, FBGEMM, EAGER = "stock PyTorch", "FBGEMM", "sparse_dispatch, eager"


class Workload(NamedTuple):
    optimizer: str = "Adagrad"
    dtype: torch.dtype = torch.float32
    bag: int = 20
    tables: int = 8
    rows: int = 500_000
    width: int = 64
    batch: int = 2048


class Trainer(NamedTuple):
    step: Callable[[Tensor], Any]
    weights: list[Tensor]


def id_batches(work: Workload, device: torch.device, count: int = 64) -> list[Tensor]:
    """Tables x ids. The row of rank r comes in proportion to 1 / r^1.05; ranks are shuffled over the rows."""
    torch.manual_seed(0)
    cumulative = (torch.arange(1, work.rows + 1, dtype=torch.float64) ** -1.05).cumsum(0)
    draws = torch.rand(count, work.tables, work.batch * work.bag, dtype=torch.float64) * cumulative[-1]
    return list(torch.randperm(work.rows)[torch.searchsorted(cumulative, draws)].to(device))


class Tables(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(work.rows, work.width, mode="sum", sparse=True, dtype=work.dtype)
            for _ in range(work.tables)
        )

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return torch.cat([bag(ids[i], offsets) for i, bag in enumerate(self.bags)], 1)


def _plain_model(work: Workload, grad: Tensor, kind: Any, convert: Callable[[nn.Module], Any]) -> Trainer:
    model = Tables(work).to(grad.device)
    optimizer = kind(model.parameters(), lr=LEARNING_RATE, eps=EPS)
    run, offsets = convert(model), torch.arange(work.batch, device=grad.device) * work.bag

    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        run(ids, offsets).backward(grad)
        optimizer.step()

    return Trainer(step, [p.detach() for p in model.parameters()])


def _fbgemm(work: Workload, grad: Tensor) -> Trainer:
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


def trainers(work: Workload, device: torch.device, peers: bool) -> dict[str, Trainer]:
    """All start from the same weights."""
    torch.compiler.reset()
    grad = torch.randn(work.batch, work.tables * work.width, device=device).to(work.dtype)
    ours = getattr(sd.optim, work.optimizer)
    made = {harness.OURS: _plain_model(work, grad, ours, lambda model: sd.compile(model, fullgraph=True))}
    if peers:
        made[EAGER] = _plain_model(work, grad, ours, sd.wrap)
        if stock := {"Adagrad": torch.optim.Adagrad, "Adam": torch.optim.SparseAdam}.get(work.optimizer):
            made[STOCK] = _plain_model(work, grad, stock, lambda model: model)
        fbgemm_can = work.dtype == torch.float32 and work.optimizer != "Adam"  # it has neither on the CPU
        if fbgemm_can and importlib.util.find_spec("fbgemm_gpu"):
            made[FBGEMM] = _fbgemm(work, grad)
    for trainer in made.values():
        for table, original in zip(trainer.weights, made[harness.OURS].weights, strict=True):
            table.copy_(original)
    return made


def _stepping(trainer: Trainer, batches: list[Tensor]) -> Callable[[], Any]:
    stream: Iterator[Tensor] = itertools.cycle(batches)
    return lambda: trainer.step(next(stream))


def compare(work: Workload, device: torch.device, seconds: float) -> dict[str, float]:
    batches, made = id_batches(work, device), trainers(work, device, peers=True)
    touched = batches[0][0].unique()
    before = made[harness.OURS].weights[0][touched].double()
    for trainer, ids in itertools.product(made.values(), batches[:3]):
        trainer.step(ids)
    changes = {name: [trainer.weights[0][touched] - before] for name, trainer in made.items()}
    if work.dtype != torch.float32:
        del changes[STOCK]  # it sums duplicates in half precision, so it times the step but gets it wrong
    # Where a gradient is near eps, SparseAdam's place for eps moves a single step by up to its whole size.
    harness.check_agreement(changes, tolerance=0.5 if work.optimizer == "Adam" else 1e-2)
    return harness.median_ms({name: _stepping(trainer, batches) for name, trainer in made.items()}, seconds)


def compare_heights(device: torch.device, seconds: float) -> None:
    steps = {}
    for work in (Workload(tables=4), Workload(tables=4, rows=5_000_000)):
        steps[f"{work.rows:,}"] = _stepping(
            trainers(work, device, False)[harness.OURS], id_batches(work, device)
        )
    times = harness.median_ms(steps, seconds)
    allocated = {rows: harness.allocations(step).total for rows, step in steps.items()}
    print("\nFour tables, compiled, with Adagrad.\n")
    print("| Rows | Median ms | MB allocated in a step |\n|---|---|---|")
    for rows, ms in times.items():
        print(f"| {rows} | {ms:.3g} | {allocated[rows] / 1e6:.1f} |")


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    warnings.filterwarnings("ignore", "Sparse invariant checks")
    title = "A step on 8 tables of 500,000 x 64, batch 2,048"
    table = harness.Table(title, options.device, ["Optimizer", "Dtype", "Ids a bag"], [STOCK, FBGEMM, EAGER])
    variants = [
        {},
        {"dtype": torch.bfloat16},
        {"optimizer": "RowwiseAdagrad"},
        {"optimizer": "Adam"},
        {"bag": 1},
    ]
    for work in (Workload(**variant) for variant in variants):
        labels = [work.optimizer, str(work.dtype).removeprefix("torch."), work.bag]
        table.add(labels, compare(work, options.device, options.seconds))
        torch.compiler.reset()
        gc.collect()
    compare_heights(options.device, options.seconds)


if __name__ == "__main__":
    main()
