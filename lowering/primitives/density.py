"""The choice between the sparse and the dense kernel of a product. It is made in each call, from sizes."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.cost.formula import Cost
from sparse_dispatch.lowering.cost.machine import CPU, Machine
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.cpu.dense_linear import MOST_COLUMNS, dense_linear
from sparse_dispatch.lowering.kernels.select import runs_cpp

_FEWEST_ENTRIES = 4096


def product_cost(rows: int, columns: int, nnz: int, width: int, itemsize: int) -> Cost:
    """As `segment_reduce` states it for CSR with 64-bit indices."""
    gathered = nnz * width * itemsize
    return Cost(
        2 * nnz * width,
        gathered + nnz * (8 + itemsize) + (rows + 1) * 8,
        rows * width * itemsize,
        lookups=nnz + rows,
        gathered=gathered,
        footprint=columns * width * itemsize,
    )


@functools.lru_cache(maxsize=256)
def choose_kernel(
    rows: int, columns: int, nnz: int, width: int, itemsize: int, machine: Machine = CPU
) -> choices.Choice:
    cost = product_cost(rows, columns, nnz, width, itemsize)
    dense = choices.dense_kernel_seconds(machine, rows, columns, nnz, width, itemsize)
    return choices.kernel_by_density(machine.seconds(cost), dense)


def is_dense_enough(rows: int, columns: int, nnz: int) -> bool:
    """All that a usual call pays for the choice."""
    return nnz > _FEWEST_ENTRIES and nnz >= rows * columns * choices.LEAST_DENSITY and columns <= MOST_COLUMNS


def ran_densely(row: Axis, col: Axis, weights: Tensor, x: Tensor, acc: torch.dtype, output: Tensor) -> bool:
    """Computes output = x @ W.T by the dense kernel, if that is allowed and quicker."""
    if not (runs_cpp(x) and x.dtype in FLOATS and weights.dtype in FLOATS):
        return False
    if row.stored is None or col.stored is None:
        return False
    choice = choose_kernel(row.size, col.size, row.nnz, x.size(0), acc.itemsize)
    ran = choice.chosen == choices.DENSE and dense_linear(row, col, weights, x, acc, output)
    if choice.chosen == choices.DENSE and not ran:
        choice = choice._replace(chosen=choices.SPARSE, remark="the dense operand is not finite")
    choices.tell(choice)
    return ran
