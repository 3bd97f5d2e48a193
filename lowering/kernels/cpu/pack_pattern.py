"""The launcher of csrc/pack_pattern.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import declarations
from sparse_dispatch.lowering.kernels.ownership import unobserved
from sparse_dispatch.lowering.kernels.packing import packed_words
from sparse_dispatch.lowering.kernels.reference import pack_pattern as reference


@functools.cache
def _kernel(offset: torch.dtype, index: torch.dtype) -> Kernel | None:
    return build("pack_pattern", declarations(Offset=offset, Index=index), fields=6)


def _packed(row: Axis, col: Axis) -> Tensor:
    offsets, ids = row.grouping.offsets, col.ids
    if (kernel := _kernel(offsets.dtype, ids.dtype)) is None:
        return reference.pack_pattern(row, col)
    packed = ids.new_empty(packed_words(row.size, col.size, row.nnz), dtype=torch.int32)
    kernel(offsets.data_ptr(), ids.data_ptr(), packed.data_ptr(), row.size, col.size, torch.get_num_threads())
    return packed


def pack_pattern(row: Axis, col: Axis) -> Tensor:
    """Of entries that are stored row by row. The axes keep the result."""
    return row.derive("packed", col, lambda: unobserved(lambda: _packed(row, col), row.device))
