"""The launcher of csrc/segment_reduce.h."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis
from sparse_dispatch.lowering.epilogue import Epilogue
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import (
    BLOCK,
    address_of,
    declarations,
    dtype_of,
    tile_for,
)
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, epilogue_struct
from sparse_dispatch.lowering.kernels.reference import segment_reduce as reference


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


def _prepared(row: Axis, col: Axis, *kinds: Any) -> tuple[Kernel | None, tuple[int, ...], bool, object]:
    """The kernel, the addresses of its indices, whether a row is long, and what keeps those indices alive."""
    weight, x, acc, width, *fused = kinds
    offsets, order = row.grouping
    indices = (offsets, row.grouped_ids(col), None if weight is None else order)
    kernel = _kernel((*map(dtype_of, indices), weight, x), acc, tile_for(width, acc), *fused)
    return kernel, tuple(map(address_of, indices)), row.longest_group >= BLOCK, indices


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
    width = x.shape[1]
    x = x.contiguous() if width == 1 else x
    fused = tuple([Operand(t.dtype, t.stride(1) == 1) for t in operands]), tuple([t.dtype for t in outputs])
    kinds = (dtype_of(weights), x.dtype, acc, width, epilogue, *fused)
    kernel, indices, has_long_rows, _ = row.derive(kinds, col, lambda: _prepared(row, col, *kinds))
    if kernel is None:
        return reference.segment_reduce(row, col, weights, x, acc, epilogue, operands, outputs)
    partials = x.new_empty((row.nnz // BLOCK, width), dtype=acc) if has_long_rows else None
    kernel(
        *indices,
        address_of(weights),
        x.data_ptr(),
        address_of(partials),
        x.stride(0),
        row.size,
        row.nnz,
        width,
        torch.get_num_threads(),
        *[field for t in operands for field in (t.data_ptr(), t.stride(0))],
        *map(address_of, outputs),
    )
