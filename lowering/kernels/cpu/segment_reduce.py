"""The launcher of csrc/segment_reduce.h, which checks the indices as it reads them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, Recipe, build
from sparse_dispatch.lowering.kernels.cpu.config import (
    BLOCK,
    PreparedProduct,
    address_of,
    declarations,
    dtype_of,
    tile_for,
)
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, epilogue_struct
from sparse_dispatch.lowering.kernels.cpu.hot import is_hot
from sparse_dispatch.lowering.kernels.memory import as_rows, note_gather
from sparse_dispatch.lowering.kernels.reference import segment_reduce as reference
from sparse_dispatch.lowering.torch_internals import empty_on_cpu


def _recipe(
    inputs: tuple[torch.dtype | None, ...],
    acc: torch.dtype,
    tile: tuple[int, int],
    epilogue: Program,
    operands: tuple[Operand, ...],
    outputs: tuple[torch.dtype, ...],
) -> Recipe:
    types = dict(zip(("Offset", "Index", "Order", "Weight", "Input"), inputs, strict=True))
    config = declarations(**types, Acc=acc, kLanes=tile[0], kVectors=tile[1], kBlock=BLOCK)
    config += epilogue_struct(epilogue, operands, outputs)
    return "segment_reduce", config, 13 + 2 * len(operands) + len(outputs), True


@functools.cache
def _kernel(*key: Any) -> Kernel | None:
    return build(*_recipe(*key))


def launch(
    matrix: Sequence[Tensor | None],
    nnz: int,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Program,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
    tile: tuple[int, int] | None = None,
) -> bool:
    """`matrix` is the offsets, the ids, the order and the weights. False if it cannot, or an index is bad."""
    (columns, width), rows = x.shape, outputs[0].shape[0]
    x = x.contiguous() if width == 1 else x
    inputs = (*matrix, x)
    fused = tuple([Operand(t.dtype, t.stride(1) == 1) for t in operands]), tuple([t.dtype for t in outputs])
    key = tuple(map(dtype_of, inputs)), acc, tile or tile_for(width, acc), epilogue, *fused
    if not (tile or epilogue is not IDENTITY or is_hot(_recipe, key, width, (nnz + columns + rows) * width)):
        return _launch_general(matrix, nnz, x, acc, *outputs)
    if (kernel := _kernel(*key)) is None:
        return False
    if matrix[1] is not None:
        note_gather(x, nnz)
    return bool(
        kernel(
            *map(address_of, inputs),
            *(0, x.stride(0), columns, rows, nnz, width, torch.get_num_threads(), 0),
            *[field for t in operands for field in (t.data_ptr(), t.stride(0))],
            *map(address_of, outputs),
        )
    )


def _launch_general(
    matrix: Sequence[Tensor | None], nnz: int, x: Tensor, acc: torch.dtype, output: Tensor
) -> bool:
    """See Note [General kernels]."""
    *indices, weights = matrix
    sums = output if output.dtype == acc else torch.empty_like(output, dtype=acc)
    matrix, tile = (*indices, None if weights is None else weights.to(acc)), (min(x.size(1), 2), 1)
    is_valid = launch(matrix, nnz, as_rows(x.to(acc)), acc, IDENTITY, (), [sums], tile)
    if sums is not output:
        output.copy_(sums)
    return is_valid


def segment_reduce(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Program,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    offsets, order = row.grouping
    matrix = offsets, row.grouped_ids(col), None if weights is None else order, weights
    if not launch(matrix, row.nnz, x, acc, epilogue, operands, outputs):
        reference.segment_reduce(row, col, weights, x, acc, epilogue, operands, outputs)


@functools.lru_cache(maxsize=1024)
def _plain_key(width: int, *inputs: torch.dtype | None) -> tuple[Any, ...] | None:
    *_, weight, dtype = inputs
    if not (width and dtype in FLOATS and weight == dtype):
        return None
    acc = accumulation_dtype(dtype)
    return inputs, acc, tile_for(width, acc), IDENTITY, (), (dtype,)


def prepared_product(
    offsets: Tensor, ids: Tensor, order: Tensor | None, weights: Tensor, x: Tensor
) -> PreparedProduct | None:
    """With no epilogue, for operands that fit and are contiguous."""
    (columns, *tail), rows, nnz, dtype = x.shape, offsets.numel() - 1, ids.numel(), x.dtype
    width, shape, strides = tail[0] if tail else 1, (rows, *tail), (*tail, 1)
    key = _plain_key(width, offsets.dtype, ids.dtype, dtype_of(order), weights.dtype, dtype)
    is_wanted = key and columns and is_hot(_recipe, key, width, (nnz + columns + rows) * width, counts=False)
    if not is_wanted or (kernel := _kernel(*key)) is None:  # type: ignore[misc]
        return None

    # Addresses are read anew: sharing memory with another process moves it.
    def call(weights: Tensor, x: Tensor) -> Tensor | None:
        output = empty_on_cpu(shape, strides, dtype)
        note_gather(x, nnz)
        is_valid = kernel(
            *(offsets.data_ptr(), ids.data_ptr(), address_of(order), weights.data_ptr(), x.data_ptr(), 0),
            *(width, columns, rows, nnz, width, torch.get_num_threads(), 0, output.data_ptr()),
        )
        return output if is_valid else None

    return call
