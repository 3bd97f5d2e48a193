"""The launcher of csrc/sampled_blocks.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations
from sparse_dispatch.lowering.kernels.cpu.panels import (
    lanes_of,
    samples_fields,
    threads_for,
    tile_rows,
    with_unit_stride,
)
from sparse_dispatch.lowering.kernels.reference import sampled_blocks as reference

_VECTORS = 16  # of a panel's row: enough to pay for adding up the lanes


@functools.cache
def _kernel(dtypes: tuple[torch.dtype, ...], rows: int, single: bool) -> Kernel | None:
    types = dict(zip(("Offset", "Index", "P", "Q", "Acc"), dtypes, strict=True))
    config = declarations(
        **types, kLanes=lanes_of(types["Acc"]), kVectors=_VECTORS, kRows=rows, kSingle=single
    )
    return build("sampled_blocks", config, fields=16)


def sampled_blocks(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    if q.size(1) > p.size(1):  # the panel is read at random, so it holds the narrower operand
        row, col, p, q, output = col, row, q, p, output.mT
    samples, (_, height, breadth) = p.size(0), output.shape
    (offsets, order), index = row.grouping, row.grouped_ids(col)
    assert index is not None
    dtypes = (offsets.dtype, index.dtype, p.dtype, q.dtype, acc)
    kernel = _kernel(dtypes, tile_rows(height), height == breadth == 1)
    if kernel is None:
        return reference.sampled_blocks(row, col, p, q, acc, output)
    p, q, lanes = with_unit_stride(p), with_unit_stride(q), lanes_of(acc)
    in_place = order is None and output.dtype == acc and output.is_contiguous()
    sums = output.zero_() if in_place else output.new_zeros(output.shape, dtype=acc)
    panel = q.new_empty(q.size(1) * min(-(-samples // lanes), _VECTORS) * lanes, dtype=acc)
    threads = threads_for(min(samples, _VECTORS * lanes) * (sums.numel() + p.size(1) + q.size(1)))
    kernel(
        *map(address_of, (offsets, index, panel, sums)),
        *(height, breadth, *samples_fields(p), *samples_fields(q)),
        *(samples, p.size(1), q.size(1), threads),
    )
    if order is not None:
        output[order] = sums.to(output.dtype)
    elif not in_place:
        output.copy_(sums)
