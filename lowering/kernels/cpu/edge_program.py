"""The launcher of csrc/edge_program.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.edge_program import ENTRY, EdgeProgram
from sparse_dispatch.lowering.ir.epilogue import Epilogue
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, address_of, dtype_of
from sparse_dispatch.lowering.kernels.cpu.edge_source import Source
from sparse_dispatch.lowering.kernels.cpu.edge_values import Signature, Values, entries_for, group_for
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand
from sparse_dispatch.lowering.kernels.reference import edge_program as reference


@functools.cache
def _kernel(
    signature: Signature,
    offset: torch.dtype,
    epilogue: Epilogue,
    extras: tuple[Operand, ...],
    outputs: tuple[torch.dtype, ...],
) -> tuple[Kernel | None, int]:
    """And the bytes of partial results for one block and group of heads."""
    values = Values(signature)
    source = Source(values)
    fields = 8 + len(signature.indices) + len(signature.operands) + 2 * len(extras) + len(outputs)
    kernel = build("edge_program", source.config(offset, epilogue, extras, outputs), fields)
    return kernel, source.state_bytes * -(-values.width // (values.lanes * values.vectors))


def edge_program(
    program: EdgeProgram,
    axes: Sequence[Axis],
    heads: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    epilogue: Epilogue,
    extras: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    program = program.without_heads if heads == 1 else program
    offsets, order, partials = None, None, None
    indices: list[Tensor | None]
    if program.is_map:
        nnz, indices = len(outputs[0]), [axis.ids for axis in axes]
    else:
        row = axes[0]
        nnz, (offsets, order) = row.nnz, row.grouping
        indices = [None, *map(row.grouped_ids, axes[1:])]
        order = order if any(read.place == ENTRY for read in program.reads.values()) else None
    widest = max(widths, default=1)
    group = entries_for(nnz, acc) if program.is_map and heads == 1 else group_for(heads, widest, acc)
    dtypes = tuple(x.dtype for x in operands), tuple(map(dtype_of, indices)), dtype_of(order)
    kernel, partial_bytes = _kernel(
        Signature(program, widths, *dtypes, acc, group),
        dtype_of(offsets) or torch.int64,
        epilogue,
        tuple(Operand(x.dtype, x.stride(1) == 1) for x in extras),
        tuple(x.dtype for x in outputs),
    )
    if kernel is None:
        return reference.edge_program(program, axes, heads, operands, widths, acc, epilogue, extras, outputs)
    if offsets is not None and axes[0].longest_group >= BLOCK:
        partials = offsets.new_empty(nnz // BLOCK * heads // group * partial_bytes, dtype=torch.uint8)
    last = len(program.results) - 1
    kernel(
        *map(address_of, (offsets, partials)),
        *(len(outputs[0]), heads * widest, torch.get_num_threads(), nnz, heads),
        *map(address_of, (order, *indices, *operands, *outputs[:last])),
        *[field for x in extras for field in (x.data_ptr(), x.stride(0))],
        *map(address_of, outputs[last:]),
    )
