"""What steps on the GPU's path cost the host, with no GPU. Exits with 1 if one misses its budget.

Launches are those of Triton's kernels, Inductor's among them, and one for each ATen operator that computes.
Host time is that of Triton's real launcher on a driver that returns at once. The tensors are tiny, so that
ATen's work on the CPU stands for its launches.
"""

import argparse
import ctypes
import itertools
import os
import sys
import timeit
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ["TRITON_INTERPRET"] = "0"
sys.path.append(str(Path(__file__).parent.parent / "tests"))

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

import sparse_dispatch as sd
from gpu_path import aten_work
from ptx import driver, inductor
from sparse_dispatch.lowering.kernels.select import on_cpu_use

NODES, EDGES, WIDTH = 64, 256, 16

Step = Callable[[], object]


class Budget(NamedTuple):
    launches: int
    sorts: int | None = None
    host_reads: int | None = 0
    microseconds: float | None = None


class Work(NamedTuple):
    triton: list[str]
    aten: list[str]
    host_reads: list[str]

    @property
    def launches(self) -> list[str]:
        return self.triton + self.aten


# To add a row, decorate a function that returns its step and its budget.
ROWS: dict[str, Callable[[], tuple[Step, Budget]]] = {}


def row(name: str) -> Callable[[Callable[[], tuple[Step, Budget]]], object]:
    return lambda make: ROWS.setdefault(name, make)


def work_of(step: Step) -> Work:
    """Once it is warm. The kernels really run, since the host may go on to use what they wrote."""
    for _ in range(3):
        step()
    with driver.launched_kernels() as kernels, aten_work() as (operators, reads):
        step()
    return Work(kernels, operators, reads)


def microseconds_of(step: Step) -> float:
    # No kernel fills new memory, and ATen may index with it. With this option, glibc hands out zeros.
    perturb, mallopt = -6, ctypes.CDLL(None).mallopt
    mallopt(perturb, 255)
    with driver.returning_at_once():
        least = min(timeit.repeat(step, number=3, repeat=50)) / 3
    mallopt(perturb, 0)
    return least * 1e6


@triton.jit
def _copy_kernel(x, y, count, BLOCK: tl.constexpr):
    k = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + k, tl.load(x + k, k < count), k < count)


def bare_launch_microseconds() -> float:
    x, y = torch.zeros(2, 128)
    return microseconds_of(lambda: _copy_kernel[(1,)](x, y, 128, BLOCK=128))


def adjacency() -> Tensor:
    dense = torch.zeros(NODES * NODES).index_fill(0, torch.randperm(NODES * NODES)[:EDGES], 1)
    return dense.view(NODES, NODES).to_sparse_csr()


def forward_and_backward(model: nn.Module, *inputs: Tensor) -> Step:
    compiled, parameters = sd.compile(model, fullgraph=True), list(model.parameters())
    upstream = torch.randn_like(compiled(*inputs))
    return lambda: torch.autograd.grad(compiled(*inputs), parameters, upstream)


def product(a: Tensor) -> tuple[Step, Budget]:
    x, launches = torch.randn(NODES, WIDTH), 3
    return lambda: a @ x, Budget(launches, sorts=0, microseconds=3 * launches * bare_launch_microseconds())


row("CSR @ dense, eager, borrowed indices")(lambda: product(sd.wrap(adjacency())))
row("CSR @ dense, eager, owned indices")(lambda: product(sd.wrap(adjacency()).clone()))


class GCN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, a: Tensor, x: Tensor) -> Tensor:
        x = (a @ (x @ self.first.weight) + self.first.bias).relu()
        return a @ (x @ self.second.weight) + self.second.bias


@row("Two-layer GCN, compiled, forward and backward")
def gcn() -> tuple[Step, Budget]:
    return forward_and_backward(GCN(), adjacency(), torch.randn(NODES, WIDTH)), Budget(30)


@row("GATConv, compiled, forward and backward")
def gat() -> tuple[Step, Budget]:
    from torch_geometric.nn import GATConv

    layer = GATConv(WIDTH, WIDTH, heads=2, add_self_loops=False)  # PyG's own self loops make the host wait
    inputs = torch.randn(NODES, WIDTH), torch.randint(NODES, (2, EDGES))
    return forward_and_backward(layer, *inputs), Budget(30, sorts=2)


def optimizer_step(name: str) -> tuple[Step, Budget]:
    parameters = [torch.randn(WIDTH, WIDTH, requires_grad=True) for _ in range(100)]
    for parameter in parameters:
        parameter.grad = torch.randn(WIDTH, WIDTH)
    stock = work_of(getattr(torch.optim, name.removeprefix("Rowwise"))(parameters, foreach=True).step)
    return getattr(sd.optim, name)(parameters).step, Budget(len(stock.launches))


for _name in ("SGD", "Adagrad", "RowwiseAdagrad", "Adam", "AdamW"):
    row(f"sd.optim.{_name}, 100 dense parameters")(partial(optimizer_step, _name))


class Tables(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        modes = itertools.islice(itertools.cycle(("sum", "mean")), count)
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(3 + n, WIDTH >> n % 3, mode=mode, sparse=True) for n, mode in enumerate(modes)
        )

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return torch.cat([bag(ids[i], offsets) for i, bag in enumerate(self.bags)], 1)


def tables_step(count: int) -> tuple[Step, Budget]:
    model, inputs = Tables(count), (torch.randint(3, (count, 6)), torch.tensor([0, 1, 1, 4]))
    compiled, optimizer = sd.compile(model, fullgraph=True), sd.optim.Adagrad(model.parameters())
    upstream = torch.randn_like(compiled(*inputs))

    def step() -> None:
        optimizer.zero_grad()
        compiled(*inputs).backward(upstream)
        optimizer.step()

    return step, Budget(25, sorts=1)


for _count in (26, 200):
    row(f"{_count} tables, compiled: lookup, backward and Adagrad")(partial(tables_step, _count))


def report(name: str, step: Step, budget: Budget) -> bool:
    """Returns whether the step keeps its budget."""
    work = work_of(step)
    sorts = sum("sort" in kernel.replace("searchsorted", "") for kernel in work.launches)
    measured = Budget(len(work.launches), sorts, len(work.host_reads), microseconds_of(step))
    missed = False
    print(f"\n{name}")
    for measure, found, most in zip(Budget._fields, measured, budget, strict=True):
        verdict = "" if most is None else f"  budget {most:<6.0f}{'MISSED' if found > most else 'ok'}"
        missed |= "MISSED" in verdict
        print(f"  {measure.replace('_', ' '):14}{found:6.0f}{verdict}")
    for kind, names in zip(("Triton", "ATen", "Reads"), work, strict=True):
        if names:
            print(f"  {kind}:", ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()))
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a part of the names of the rows to run")
    only = parser.parse_args().only
    if not (names := [name for name in ROWS if only.lower() in name.lower()]):
        parser.error(f"no row has {only!r} in its name; the rows are {list(ROWS)}")
    warnings.filterwarnings("ignore", "Sparse (... tensor support|invariant checks)")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    driver.install()
    with on_cpu_use("triton"), inductor.generating_triton():
        kept = [report(name, *ROWS[name]()) for name in names]
    return 0 if all(kept) else 1


if __name__ == "__main__":
    sys.exit(main())
