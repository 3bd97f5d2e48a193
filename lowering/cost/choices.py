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


def _fetching(columns: int, itemsize: int) -> float:
    return CPU.work_seconds(Cost(0, columns * itemsize, lookups=1, gathered=columns * itemsize))


def _multiplying(inner: int, columns: int, itemsize: int, degree: float) -> float:
    """An edge's share of the product of a row that `degree` edges have."""
    return CPU.work_seconds(Cost(2 * inner * columns, 0, columns * itemsize)) / max(degree, 1e-9)


ON_EDGES, ON_NODES = "on the edges", "on the nodes"


def moving_a_product(degree: float, inner: int, columns: int, itemsize: int) -> Choice:
    """For each edge. On the nodes it has fewer rows, but an edge fetches `columns` instead of `inner`."""
    costs = {
        ON_EDGES: _fetching(inner, itemsize) + _multiplying(inner, columns, itemsize, 1),
        ON_NODES: _fetching(columns, itemsize) + _multiplying(inner, columns, itemsize, degree),
    }
    return Choice("product", min(costs, key=costs.__getitem__), costs, "s an edge")


AGGREGATE_FIRST, MULTIPLY_FIRST = "after aggregating", "before aggregating"


def ordering_an_aggregation(
    hops: int, out_degree: float, in_degree: float, inner: int, columns: int, itemsize: int, has_summand: bool
) -> Choice:
    """For each edge. What is added to the aggregate needs a product after it in either plan."""
    at_sources, at_targets = (_multiplying(inner, columns, itemsize, n) for n in (out_degree, in_degree))
    costs = {
        AGGREGATE_FIRST: hops * _fetching(inner, itemsize) + at_targets,
        MULTIPLY_FIRST: hops * _fetching(columns, itemsize) + at_sources + has_summand * at_targets,
    }
    return Choice("product", min(costs, key=costs.__getitem__), costs, "s an edge")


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
