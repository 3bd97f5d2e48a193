"""The launcher of csrc/transpose_compressed.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations
from sparse_dispatch.lowering.kernels.index_checks import checked_offsets


@functools.cache
def _kernel(index: torch.dtype, value: torch.dtype) -> Kernel | None:
    return build("transpose_compressed", declarations(Index=index, Value=value), fields=11, returns=True)


def transpose_compressed(
    offsets: Tensor, ids: Tensor, values: Tensor, length: int, index: torch.dtype, places: Tensor | None
) -> list[Tensor] | None:
    """The offsets, ids and values of the `length` rows across. None if an index is bad, or with no kernel."""
    rows, nnz = len(offsets) - 1, len(ids)
    # Each task has a count for every row across, so this makes about four counts an entry at most.
    tasks = min(torch.get_num_threads(), 1 + 4 * nnz // (length + 16384))
    if (kernel := _kernel(index, values.dtype)) is None:
        return None
    source = (
        checked_offsets(offsets, rows, nnz, "row", index),
        ids.to(index).contiguous(),
        values.contiguous(),
    )
    result = [source[1].new_empty(length + 1), source[1].new_empty(nnz), values.new_empty(nnz)]
    cursors = source[1].new_zeros(tasks * length)
    return (
        result if kernel(*map(address_of, (*source, *result, places, cursors)), rows, length, tasks) else None
    )
