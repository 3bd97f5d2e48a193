"""The launcher of csrc/segment_reduce.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis
from sparse_dispatch.lowering.epilogue import Epilogue
from sparse_dispatch.lowering.kernels import reference
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import (
    BLOCK,
    address_of,
    declarations,
    dtype_of,
    tile_for,
)
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, epilogue_struct


@functools.cache
def _kernel(
    inputs: tuple[torch.dtype | None, ...],
    acc: torch.dtype,
    tile: tuple[int, int],
    epilogue: Epilogue,
    operands: tuple[Operand, ...],
    outputs: tuple[torch.dtype, ...],
) -> Kernel | None:
    types = dict(zip(("Offset", "Index", "Order", "Weight", "Input"), inputs, strict=True))
    config = declarations(**types, Acc=acc, kLanes=tile[0], kVectors=tile[1], kBlock=BLOCK)
    config += epilogue_struct(epilogue, operands, outputs)
    return build("segment_reduce", config, fields=11 + 2 * len(operands) + len(outputs))


def segment_reduce(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    offsets, order = row.grouping
    width = x.size(1)
    x = x.contiguous() if width == 1 else x
    inputs = (offsets, row.grouped_ids(col), None if weights is None else order, weights, x)
    kernel = _kernel(
        tuple(map(dtype_of, inputs)),
        acc,
        tile_for(width, acc),
        epilogue,
        tuple(Operand(t.dtype, t.stride(1) == 1) for t in operands),
        tuple([t.dtype for t in outputs]),
    )
    if kernel is None:
        return reference.segment_reduce(row, col, weights, x, acc, epilogue, operands, outputs)
    partials = x.new_empty((row.nnz // BLOCK, width), dtype=acc) if row.longest_group >= BLOCK else None
    kernel(
        *map(address_of, inputs),
        address_of(partials),
        x.stride(0),
        row.size,
        row.nnz,
        width,
        torch.get_num_threads(),
        *[field for t in operands for field in (t.data_ptr(), t.stride(0))],
        *map(address_of, outputs),
    )
