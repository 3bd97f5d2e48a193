"""The launcher of csrc/segment_argmax.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, address_of, declarations, dtype_of, lanes_for
from sparse_dispatch.lowering.kernels.reference import segment_argmax as reference


@functools.cache
def _kernel(inputs: tuple[torch.dtype | None, ...], acc: torch.dtype, lanes: int) -> Kernel | None:
    types = dict(zip(("Offset", "Index", "Order", "Weight", "Input"), inputs, strict=True))
    return build("segment_argmax", declarations(**types, Acc=acc, kLanes=lanes, kBlock=BLOCK), fields=13)


def segment_argmax(
    row: Axis, col: Axis, weights: Tensor | None, x: Tensor, sign: int, acc: torch.dtype, output: Tensor
) -> None:
    offsets, order = row.grouping
    inputs, width = (offsets, row.grouped_ids(col), order, weights, x), x.size(1)
    kernel = _kernel(tuple(map(dtype_of, inputs)), acc, lanes := lanes_for(width, acc))
    if kernel is None or row.nnz >= 2**31:  # the kernel counts entries in lanes of 32 bits
        return reference.segment_argmax(row, col, weights, x, sign, acc, output)
    partials = None
    if row.longest_group >= BLOCK:
        partials = x.new_empty((row.nnz // BLOCK, -(-width // lanes), 2, lanes), dtype=acc)
    sizes = x.stride(0), row.size, row.nnz, width
    kernel(*map(address_of, (*inputs, output, partials)), *sizes, sign, torch.get_num_threads())
