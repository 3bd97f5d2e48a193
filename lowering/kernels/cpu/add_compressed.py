"""The launcher of csrc/add_compressed.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import TASKS_PER_THREAD, address_of, declarations
from sparse_dispatch.lowering.kernels.index_checks import checked_offsets

_LEAST_TASK = 1 << 13


@functools.cache
def _kernel(index: torch.dtype, value: torch.dtype, places: bool) -> Kernel | None:
    return build(
        "add_compressed",
        declarations(Index=index, Value=value, Acc=accumulation_dtype(value), kPlaces=places),
        17,
    )


def add_compressed(
    a: Sequence[Tensor], b: Sequence[Tensor], alpha: float, index: torch.dtype, places: Tensor | None
) -> list[Tensor] | None:
    """Each matrix is its offsets, ids and values. None if the kernel cannot be built."""
    rows, values = len(a[0]) - 1, a[2]
    if (kernel := _kernel(index, values.dtype, places is not None)) is None:
        return None
    operands = []
    for offsets, ids, x in (a, b):  # ids are only compared and copied, so they need no check
        operands += [checked_offsets(offsets, rows, len(ids), "row", index), ids.to(index), x]
    operands = [t.contiguous() for t in operands]
    scale = values.new_tensor(alpha, dtype=accumulation_dtype(values.dtype))
    threads = torch.get_num_threads()
    tasks = min(TASKS_PER_THREAD * threads, 1 + (rows + len(a[1]) + len(b[1])) // _LEAST_TASK)
    cuts = values.new_zeros((tasks + 1, 4), dtype=torch.int64)

    halves = (None, None) if places is None else (places, places[len(a[1]) :])

    def launch(stage: int, *result: Tensor | None) -> None:
        kernel(*map(address_of, (*operands, *result, *halves, scale, cuts)), rows, stage, tasks, threads)

    launch(0, None, None, None)
    total = int(cuts[-1, -1])
    result = [operands[0].new_empty(rows + 1), operands[1].new_empty(total), values.new_empty(total)]
    launch(1, *result)
    return result
