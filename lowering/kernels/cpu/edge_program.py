"""The launcher of csrc/edge_program.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.edge_program import ENTRY
from sparse_dispatch.lowering.ir.program import Program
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
    epilogue: Program,
    extras: tuple[Operand, ...],
    outputs: tuple[torch.dtype, ...],
) -> tuple[Kernel | None, int]:
    """And the bytes of partial results for one block and group of heads."""
    values = Values(signature)
    source = Source(values)
    fields = 8 + len(signature.indices) + len(signature.operands) + 2 * len(extras) + len(outputs)
    kernel = build("edge_program", source.config(offset, epilogue, extras, outputs), fields)
    return kernel, source.state_bytes * -(-values.width // (values.lanes * values.vectors))


class Launch:
    """For tensors with the dtypes, widths and strides of these; see Note [Prepared calls]."""

    def __init__(
        self,
        program: Program,
        heads: int,
        operands: Sequence[Tensor],
        widths: tuple[int, ...],
        acc: torch.dtype,
        epilogue: Program,
        extras: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        self.program = program.without_heads if heads == 1 else program
        self.heads, self.widths, self.acc, self.epilogue = heads, widths, acc, epilogue
        self.is_map, self.widest = program.is_map, max(widths, default=1)
        self.reads_entries = any(read.place == ENTRY for read in program.reads.values())
        self.operands, self.outputs = (tuple(x.dtype for x in part) for part in (operands, outputs))
        self.extras = tuple(Operand(x.dtype, x.stride(1) == 1) for x in extras)
        # Each extra's address and row stride go before the epilogue's outputs, which are the last fields.
        self.places = [(len(program.results) - 1 - len(outputs), x.stride(0)) for x in extras]
        self._kernels: dict[tuple[object, ...], tuple[Kernel | None, int]] = {}

    def _find(self, entries: int | None, arrays: Sequence[Tensor | None]) -> tuple[Kernel | None, int]:
        offset, order, *indices = map(dtype_of, arrays)
        group = entries or group_for(self.heads, self.widest, self.acc)
        signature = Signature(
            self.program, self.widths, self.operands, tuple(indices), order, self.acc, group
        )
        kernel, size = _kernel(signature, offset or torch.int64, self.epilogue, self.extras, self.outputs)
        return kernel, self.heads // group * size

    def __call__(
        self,
        axes: Sequence[Axis],
        rows: int,
        operands: Sequence[Tensor],
        extras: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> bool:
        """False if there is no kernel."""
        arrays: list[Tensor | None]
        if self.is_map:
            nnz, arrays = rows, [None, None, *[axis.ids for axis in axes]]
        else:
            row = axes[0]
            nnz, (offsets, order) = row.nnz, row.grouping
            arrays = [offsets, order if self.reads_entries else None, None, *map(row.grouped_ids, axes[1:])]
        entries = entries_for(nnz, self.acc) if self.is_map and self.heads == 1 else None
        key = entries, *[None if x is None else x.dtype for x in arrays]
        kernel, partial_bytes = self._kernels.get(key) or self._kernels.setdefault(
            key, self._find(entries, arrays)
        )
        if kernel is None:
            return False
        partials = None
        if not self.is_map and nnz >= BLOCK and row.longest_group >= BLOCK:
            partials = offsets.new_empty(nnz // BLOCK * partial_bytes, dtype=torch.uint8)
        fields = [0 if x is None else x.data_ptr() for x in (*arrays, *operands, *outputs)]
        for x, (at, stride) in zip(extras, self.places, strict=True):
            fields[at:at] = x.data_ptr(), stride
        fields[1:1] = (
            address_of(partials),
            rows,
            self.heads * self.widest,
            torch.get_num_threads(),
            nnz,
            self.heads,
        )
        kernel(*fields)
        return True


def edge_program(
    program: Program,
    axes: Sequence[Axis],
    heads: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    epilogue: Program,
    extras: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> Launch | None:
    """Returns what would run it again."""
    launch = Launch(program, heads, operands, widths, acc, epilogue, extras, outputs)
    if launch(axes, len(outputs[0]), operands, extras, outputs):
        return launch
    reference.edge_program(launch.program, axes, heads, operands, widths, acc, epilogue, extras, outputs)
    return None
