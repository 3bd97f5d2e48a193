"""The launcher of csrc/edge_tiles.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.tile_source import Source
from sparse_dispatch.lowering.kernels.reference import edge_tiles as reference

_CACHE_LINE = 64

Dtypes = tuple[torch.dtype, ...]


@functools.cache
def _kernel(
    program: Program,
    widths: tuple[int, ...],
    acc: torch.dtype,
    ids: Dtypes,
    operands: Dtypes,
    outputs: Dtypes,
) -> Kernel | None:
    config = Source(program, widths, operands, acc).config(ids, outputs)
    return build("edge_tiles", config, 3 + len(ids) + len(operands) + 2 * len(outputs), returns=True)


def edge_tiles(
    program: Program,
    ids: Sequence[Tensor],
    nnz: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    outputs: Sequence[Tensor],
) -> None:
    groups = ids, operands, outputs
    kernel = _kernel(program, widths, acc, *(tuple(x.dtype for x in group) for group in groups))
    if kernel is None:
        return reference.edge_tiles(program, ids, nnz, operands, widths, acc, outputs)
    addresses = [x.data_ptr() for group in groups for x in group]
    fields = torch.get_num_threads(), nnz, *addresses, *(x.numel() for x in outputs)
    scratch = torch.empty(kernel(0, *fields) * _CACHE_LINE, dtype=torch.uint8, device="cpu")
    kernel(scratch.data_ptr(), *fields)
