"""The plans that the model chooses between, and a record of it for `explain`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from sparse_dispatch.lowering.cost.formula import Cost, sorting, total
from sparse_dispatch.lowering.cost.machine import CPU, Machine
from sparse_dispatch.lowering.torch_internals import InheritedVar


class Choice(NamedTuple):
    question: str
    chosen: str
    costs: Mapping[str, float]  # of each plan; empty if the model could not be asked
    unit: str = "s"
    remark: str = ""


Listener = Callable[[Choice, str | None], None]  # the second argument is a node's stack trace

_listener = InheritedVar[Listener]("choices")


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    with _listener.set_to(listener):
        yield


def tell(choice: Choice, stack_trace: str | None = None) -> None:
    if listener := _listener.get():
        listener(choice, stack_trace)


def dense_product(rows: Any, inner: Any, columns: Any, itemsize: Any) -> Cost:
    return Cost(2 * rows * inner * columns, (rows + columns) * inner * itemsize, rows * columns * itemsize)


REGROUP, SCATTER = "regroup", "scatter"


def regrouping(columns: int, itemsize: int) -> Choice:
    """For each edge, so that a graph's size makes no difference. Edges may be new in every step.

    A scatter looks up each element of a message, to read and write it. Regrouping sorts the edges instead.
    """
    row = columns * itemsize
    gather = Cost(2 * columns, row + 16, lookups=1, gathered=row)
    plans = {
        SCATTER: total([gather, Cost(0, row, row, lookups=columns)]),
        REGROUP: total([gather, sorting(1), Cost(0, 8, 8)]),
    }
    costs = {name: CPU.work_seconds(cost) for name, cost in plans.items()}
    return Choice("edges", min(costs, key=costs.__getitem__), costs, "s an edge")


SPARSE, DENSE = "sparse", "dense"

# Below this share of entries the model never prefers the dense kernel, so a call need not ask it.
LEAST_DENSITY = 1 / 16
# The dense kernel reaches this share of a BLAS's rate, and computes this many columns at once.
_DENSE_EFFICIENCY, _DENSE_COLUMNS = 0.8, 24
_DENSE_CALLS = 4


def dense_kernel_seconds(
    machine: Machine, rows: int, columns: int, nnz: int, width: int, itemsize: int
) -> float:
    """It scans the dense operand, spreads the entries into zeros, and multiplies every position."""
    lanes = -(-width // 8) * 8 if width <= 32 else -(-width // _DENSE_COLUMNS) * _DENSE_COLUMNS
    product = 2 * rows * columns * lanes * (itemsize / 4) / (machine.flops * _DENSE_EFFICIENCY)
    spreading = nnz * machine.lookup + rows * columns * itemsize / machine.cache_bandwidth
    streams = Cost(0, nnz * (12 + itemsize) + 3 * columns * width * itemsize, 2 * rows * width * itemsize)
    return _DENSE_CALLS * machine.call + product + spreading + machine.work_seconds(streams)


def kernel_by_density(sparse_seconds: float, dense_seconds: float) -> Choice:
    costs = {SPARSE: sparse_seconds, DENSE: dense_seconds}
    return Choice("kernel", min(costs, key=costs.__getitem__), costs)
