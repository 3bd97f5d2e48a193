"""The launcher of csrc/segment_reduce.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.ir.epilogue import Epilogue
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import (
    BLOCK,
    address_of,
    declarations,
    dtype_of,
    tile_for,
)
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, epilogue_struct
from sparse_dispatch.lowering.kernels.memory import note_gather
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
    return build("segment_reduce", config, fields=14 + 2 * len(operands) + len(outputs), returns=True)


def _launch(
    matrix: Sequence[Tensor | None],
    nnz: int,
    longest_row: int | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> bool:
    """`matrix` is the offsets, the ids, the order and the weights. False if it cannot, or an index is bad.

    With no `longest_row`, the offsets have not been checked.
    """
    (columns, width), rows = x.shape, outputs[0].shape[0]
    x = x.contiguous() if width == 1 else x
    inputs = (*matrix, x)
    fused = tuple([Operand(t.dtype, t.stride(1) == 1) for t in operands]), tuple([t.dtype for t in outputs])
    kernel = _kernel(tuple(map(dtype_of, inputs)), acc, tile_for(width, acc), epilogue, *fused)
    if kernel is None:
        return False
    if matrix[1] is not None:
        note_gather(x, nnz)
    may_have_long_rows = (nnz if longest_row is None else longest_row) >= BLOCK
    partials = x.new_empty(nnz // BLOCK * width, dtype=acc) if may_have_long_rows else None
    return bool(
        kernel(
            *map(address_of, (*inputs, partials)),
            *(x.stride(0), columns, rows, nnz, width, torch.get_num_threads(), 0, longest_row is None),
            *[field for t in operands for field in (t.data_ptr(), t.stride(0))],
            *map(address_of, outputs),
        )
    )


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
    matrix = offsets, row.grouped_ids(col), None if weights is None else order, weights
    if not _launch(matrix, row.nnz, row.longest_group, x, acc, epilogue, operands, outputs):
        reference.segment_reduce(row, col, weights, x, acc, epilogue, operands, outputs)


def _is_list(t: Tensor, length: int) -> bool:
    return t.is_cpu and t.shape == (length,) and t.is_contiguous()


def reduce_csr(
    offsets: Tensor | None,
    ids: Tensor | None,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> bool:
    """Reads a caller's own indices, to save comparing them with a copy. False if they do not suit."""
    if offsets is None or ids is None or not x.numel():
        return False
    nnz, rows = ids.numel(), outputs[0].shape[0]
    return (
        rows > 0
        and offsets.dtype in INDICES
        and ids.dtype in INDICES
        and _is_list(offsets, rows + 1)
        and _is_list(ids, nnz)
        and (weights is None or _is_list(weights, nnz))
        and _launch((offsets, ids, None, weights), nnz, None, x, acc, epilogue, operands, outputs)
    )
