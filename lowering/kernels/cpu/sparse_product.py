"""The launchers of csrc/sparse_product.h, product_in_one_pass.h and product_topk.h."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, are_lists, declarations
from sparse_dispatch.lowering.kernels.reference import sparse_product as reference
from sparse_dispatch.lowering.kernels.reference.sparse_product import Factor
from sparse_dispatch.lowering.limits import fits, require_room
from sparse_dispatch.lowering.torch_internals import empty_on_cpu

Product = tuple[Tensor, Tensor, Tensor]
_COUNT, _MULTIPLY, _CHECK, _QUERY, _SAMPLE = range(5)
_MOST_TERMS = 1 << 16  # of a query on one thread
_LEAST_FOR_ONE_PASS = 1 << 13  # entries on the left
_LONG_ROW = 1 << 15  # the fewest entries that threads share


@functools.cache
def _kernel(left: torch.dtype, right: torch.dtype, output: torch.dtype, acc: torch.dtype) -> Kernel | None:
    return build("sparse_product", declarations(Left=left, Right=right, Output=output, Acc=acc), fields=19)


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


def _launch(
    kernel: Kernel, stage: int, tensors: Sequence[Any], rows: int, nnz: int, columns: int, has_long_rows: bool
) -> None:
    """`rows` and `nnz` are those of the matrix whose entries the threads share."""
    values = tensors[2]
    threads = min(torch.get_num_threads(), 1 + max(len(values), nnz) // 256)
    copies = threads + has_long_rows
    sums = None if stage == _COUNT else values.new_zeros(copies * columns)
    marks = values.new_zeros(
        copies * (columns // 32 + 64 if stage == _MULTIPLY else columns), dtype=torch.int64
    )
    kernel(*map(address_of, (*tensors, sums, marks)), rows, columns, _long_row(nnz), stage, threads, 0, 0, 0)


def _long_row(nnz: int) -> int:
    return max(_LONG_ROW, nnz // 16)


def _product(kernel: Kernel, operands: Sequence[Tensor], columns: int, has_long_rows: bool) -> Product:
    rows, values = len(operands[0]) - 1, operands[2]
    sizes, offsets = (
        (rows, len(values), columns, has_long_rows),
        values.new_zeros(rows + 1, dtype=torch.int64),
    )
    _launch(kernel, _COUNT, [*operands, offsets, None, None], *sizes)
    total = int(offsets.cumsum_(0)[-1])
    require_room("matmul", f"the product's {total:,} entries", total * (8 + values.itemsize), offsets.device)
    result = offsets, offsets.new_empty(total), values.new_empty(total)
    _launch(kernel, _MULTIPLY, [*operands, *result], *sizes)
    return result


@functools.cache
def _one_pass_kernel(acc: torch.dtype) -> Kernel | None:
    return build("product_in_one_pass", declarations(Acc=acc), fields=14, returns=True)


def _in_one_pass(operands: Sequence[Tensor], columns: int) -> Product | None:
    """None if it does not suit."""
    values, (rows, inner) = operands[2], (len(offsets) - 1 for offsets in operands[::3])
    fits_keys = operands[0].dtype == torch.int32 and columns <= 1 << 24
    if not fits_keys or len(values) < _LEAST_FOR_ONE_PASS or not (kernel := _one_pass_kernel(values.dtype)):
        return None
    term_offsets = values.new_empty(rows + 1, dtype=torch.int64)
    addresses, sizes = (
        [*map(address_of, (*operands, term_offsets))],
        (rows, inner, columns, torch.get_num_threads()),
    )
    if not kernel(*addresses, 0, 0, 0, *sizes):
        return None
    if not fits(2 * (terms := int(term_offsets[-1])) * (8 + values.itemsize), values.device):
        return None
    offsets, *arrays = torch.empty_like(term_offsets), term_offsets.new_empty(terms), values.new_empty(terms)
    if not kernel(*addresses, *map(address_of, (offsets, *arrays)), *sizes):
        return None
    total = int(offsets[-1])
    ids, sums = (x.resize_(total) if 4 * total > 3 * terms else x.narrow(0, 0, total).clone() for x in arrays)
    return offsets, ids, sums


def sparse_product(a: Factor, b: Factor) -> Product:
    operands = _operands([a, b], index := _index_for(*a[:2], *b[:2]))
    if product := _in_one_pass(operands, b.col.size):
        return product
    if (kernel := _kernel(index, index, torch.int64, a.values.dtype)) is None:
        return reference.sparse_product(a, b)
    has_long_rows = a.row.nnz >= _LONG_ROW and a.row.longest_group >= _long_row(a.row.nnz)
    return _product(kernel, operands, b.col.size, has_long_rows)


def query(a: Sequence[Tensor], b: Sequence[Tensor], rows: int, inner: int, columns: int) -> Product | None:
    """Of a caller's own offsets, ids and values, where `a` is small. It checks only the rows that `a` meets.

    None if they do not suit, or an index is bad.
    """
    count, dtype = a[1].numel(), a[2].dtype
    if not (
        count < min(_LONG_ROW, inner) and dtype == b[2].dtype and dtype in (torch.float32, torch.float64)
    ):
        return None
    for (offsets, ids, values), size in ((a, rows), (b, inner)):
        are_values = values.shape == ids.shape and values.is_cpu and values.is_contiguous()
        if not (are_values and offsets.dtype == ids.dtype and are_lists(offsets, ids, size)):
            return None
    if (kernel := _kernel(a[1].dtype, b[1].dtype, torch.int64, dtype)) is None:
        return None
    addresses, ends = [t.data_ptr() for t in (*a, *b)], (ctypes.c_int64 * (rows + 1))()
    sizes = 1, count, inner, b[1].numel()
    kernel(*addresses, ctypes.addressof(ends), 0, 0, 0, 0, rows, columns, 0, _CHECK, *sizes)
    if (terms := ends[0]) < 0 or not fits(terms * (8 + dtype.itemsize), a[2].device):
        return None
    if terms + rows * (columns >> 12) > _MOST_TERMS:
        return _product(kernel, [*a, *b], columns, False)
    ids, values = empty_on_cpu((terms,), (1,), torch.int64), empty_on_cpu((terms,), (1,), dtype)
    result = ctypes.addressof(ends), ids.data_ptr(), values.data_ptr()
    kernel(*addresses, *result, 0, 0, rows, columns, 0, _QUERY, *sizes)
    if ends[0] < 0:  # there was no memory
        return None
    return (
        torch.frombuffer(ends, dtype=torch.int64).clone(),
        ids.resize_(ends[rows]),
        values.resize_(ends[rows]),
    )


def sampled_sparse_dot(row: Axis, col: Axis, p: Factor, q: Factor) -> Tensor:
    index = _index_for(row, col, *p[:2], *q[:2])
    if (kernel := _kernel(index, index, index, p.values.dtype)) is None:
        return reference.sampled_sparse_dot(row, col, p, q)
    dots, order = p.values.new_empty(row.nnz), row.grouping.order
    _launch(
        kernel,
        _SAMPLE,
        [*_operands([p, q], index), *_by_row(row, col, index), dots],
        row.size,
        row.nnz,
        p.col.size,
        False,
    )
    return dots if order is None else torch.empty_like(dots).index_put_((order,), dots)


@functools.cache
def _topk_kernel(index: torch.dtype, acc: torch.dtype) -> Kernel | None:
    return build("product_topk", declarations(Index=index, Acc=acc), fields=14)


def product_topk(a: Factor, b: Factor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    index, rows, columns = _index_for(*a[:2], *b[:2]), a.row.size, b.col.size
    if (kernel := _topk_kernel(index, a.values.dtype)) is None:
        return reference.product_topk(a, b, k, largest)
    threads = min(torch.get_num_threads(), 1 + rows // 8)
    result = a.values.new_empty(rows, k), a.values.new_empty(rows, k, dtype=torch.int64)
    tensors = *_operands([a, b], index), *result, a.values.new_zeros(threads * columns)
    kernel(*map(address_of, tensors), rows, columns, k, largest, threads)
    return result
