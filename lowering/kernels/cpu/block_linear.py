"""The launcher of csrc/block_linear.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build, instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, address_of, declarations
from sparse_dispatch.lowering.kernels.cpu.pack_pattern import pack_pattern
from sparse_dispatch.lowering.kernels.cpu.packed_linear import packed_linear
from sparse_dispatch.lowering.kernels.cpu.panels import (
    lanes_of,
    samples_fields,
    threads_for,
    tile_rows,
    with_unit_stride,
)
from sparse_dispatch.lowering.kernels.packing import can_pack, has_kernel
from sparse_dispatch.lowering.kernels.reference import block_linear as reference

# By the rows of a tile: its sums, a column of samples and a weight must fit in AVX2's 16 registers.
_MOST_VECTORS = {1: 8, 2: 4, 4: 3}
_ROW_BYTES = 256  # of a panel for single entries; see Note [Strips]
_FEW_SAMPLES = 4
_BATCHES_PER_THREAD = 4  # with fewer, threads share each batch
_BATCHES_TO_REORDER = 8  # each reads the weights again, so it then pays to put them in order


@functools.cache
def _kernel(dtypes: tuple[torch.dtype, ...], rows: int, vectors: int, single: bool) -> Kernel | None:
    types = dict(zip(("Offset", "Index", "Order", "Input", "Acc", "Output"), dtypes, strict=True))
    config = declarations(
        **types, kLanes=lanes_of(types["Acc"]), kVectors=vectors, kRows=rows, kSingle=single, kBlock=BLOCK
    )
    return build("block_linear", config, fields=22)


@functools.lru_cache(maxsize=1024)
def _vectors(samples: int, rows: int, acc: torch.dtype) -> int:
    """Of a panel's row. There are few choices, because each is a kernel to build."""
    lanes = lanes_of(acc)
    if samples <= lanes:
        return 1
    vector_bytes = lanes * acc.itemsize
    most = max(_MOST_VECTORS[rows] * instruction_set()[0] // vector_bytes, 2)
    if most > 4 and (samples <= 4 * lanes or most * vector_bytes > _ROW_BYTES):
        most = 4
    return 2 if samples <= 2 * lanes or (most == 3 and 3 * lanes < samples <= 4 * lanes) else most


def _is_packable(row: Axis, col: Axis, blocks: Tensor, x: Tensor, output: Tensor) -> bool:
    """Then the vectors can run along the weights, where a panel would leave most lanes idle."""
    return (
        x.dtype == blocks.dtype == output.dtype
        and blocks.is_contiguous()
        and output.is_contiguous()
        and has_kernel(*blocks.shape[1:])
        and can_pack(row.size, col.size)
        and row.nnz < 1 << 31
    )


def block_linear(
    row: Axis, col: Axis, blocks: Tensor, x: Tensor, bias: Tensor | None, acc: torch.dtype, output: Tensor
) -> None:
    (samples, inputs), (_, height, breadth) = x.shape, blocks.shape
    (offsets, order), index = row.grouping, row.grouped_ids(col)
    assert index is not None
    rows, single = tile_rows(height), height == breadth == 1
    if (
        samples <= (1 if single else _FEW_SAMPLES)
        and order is None
        and _is_packable(row, col, blocks, x, output)
    ):
        bias = None if bias is None else bias.contiguous()
        if bias is None or bias.dtype == x.dtype:
            packed_linear(pack_pattern(row, col), blocks, x, bias, IDENTITY, output)
            return None
    vectors = _vectors(samples, rows, acc)
    indices = (offsets, index, offsets if order is None else order)
    kernel = _kernel((*[t.dtype for t in indices], x.dtype, acc, output.dtype), rows, vectors, single)
    if kernel is None:
        return reference.block_linear(row, col, blocks, x, bias, acc, output)
    width = vectors * lanes_of(acc)
    batches = -(-samples // width)
    if single and order is not None and batches >= _BATCHES_TO_REORDER:
        blocks, order = blocks[:, 0, 0].index_select(0, order)[:, None, None], None
    blocks, x = (blocks.contiguous() if single else blocks).to(acc), with_unit_stride(x)
    bias = None if bias is None else bias.to(acc).contiguous()
    threads = threads_for(batches * width * (blocks.numel() + inputs + output.size(1)))
    panel_count = threads if batches >= _BATCHES_PER_THREAD * threads else batches
    panels = x.new_empty(panel_count * inputs * width, dtype=acc)
    kernel(
        *map(address_of, (offsets, index, order, bias, panels, blocks)),
        *(*blocks.stride(), height, breadth),
        *(*samples_fields(x), *samples_fields(output)),
        *(samples, inputs, output.size(1), panel_count, threads),
    )
