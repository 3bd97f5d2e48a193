"""The launchers of csrc/sparse_product.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations
from sparse_dispatch.lowering.kernels.reference import sparse_product as reference
from sparse_dispatch.lowering.kernels.reference.sparse_product import Factor
from sparse_dispatch.lowering.limits import require_room

_COUNT, _MULTIPLY, _SAMPLE = range(3)
_LONG_ROW = 1 << 15  # the fewest entries that threads share


@functools.cache
def _kernel(index: torch.dtype, output: torch.dtype, acc: torch.dtype) -> Kernel | None:
    return build("sparse_product", declarations(Index=index, Output=output, Acc=acc), fields=16)


def _by_row(row: Axis, col: Axis, index: torch.dtype) -> list[Tensor]:
    ids = row.grouped_ids(col)
    return [row.grouping.offsets.to(index), (col.ids if ids is None else ids).to(index)]


def _operands(factors: Sequence[Factor], index: torch.dtype) -> list[Tensor]:
    operands = []
    for row, col, values in factors:
        order = row.grouping.order
        operands += [*_by_row(row, col, index), values.contiguous() if order is None else values[order]]
    return operands


def _index_for(*axes: Axis) -> torch.dtype:
    return index_dtype(max(max(axis.size, axis.nnz) for axis in axes))


def _launch(kernel: Kernel, stage: int, tensors: Sequence[Tensor | None], row: Axis, columns: int) -> None:
    """`row` is that of the matrix whose entries the threads share."""
    values = tensors[2]
    assert values is not None
    threads = min(torch.get_num_threads(), 1 + max(len(values), row.nnz) // 256)
    long_row = max(_LONG_ROW, row.nnz // 16)
    copies = threads + (stage != _SAMPLE and row.nnz >= long_row and row.longest_group >= long_row)
    sums = None if stage == _COUNT else values.new_zeros((copies, columns))
    marks = values.new_zeros(
        (copies, columns // 32 + 64 if stage == _MULTIPLY else columns), dtype=torch.int64
    )
    kernel(*map(address_of, (*tensors, sums, marks)), row.size, columns, long_row, stage, threads)


def sparse_product(a: Factor, b: Factor) -> tuple[Tensor, Tensor, Tensor]:
    index = _index_for(*a[:2], *b[:2])
    if (kernel := _kernel(index, torch.int64, a.values.dtype)) is None:
        return reference.sparse_product(a, b)
    operands = _operands([a, b], index)
    offsets = a.values.new_zeros(a.row.size + 1, dtype=torch.int64)
    _launch(kernel, _COUNT, [*operands, offsets, None, None], a.row, b.col.size)
    total = int(offsets.cumsum_(0)[-1])
    require_room(
        "matmul", f"the product's {total:,} entries", total * (8 + a.values.itemsize), offsets.device
    )
    result = offsets, offsets.new_empty(total), a.values.new_empty(total)
    _launch(kernel, _MULTIPLY, [*operands, *result], a.row, b.col.size)
    return result


def sampled_sparse_dot(row: Axis, col: Axis, p: Factor, q: Factor) -> Tensor:
    index = _index_for(row, col, *p[:2], *q[:2])
    if (kernel := _kernel(index, index, p.values.dtype)) is None:
        return reference.sampled_sparse_dot(row, col, p, q)
    dots, order = p.values.new_empty(row.nnz), row.grouping.order
    _launch(kernel, _SAMPLE, [*_operands([p, q], index), *_by_row(row, col, index), dots], row, p.col.size)
    return dots if order is None else torch.empty_like(dots).index_put_((order,), dots)
