"""What the launchers of the kernels that work on panels share; see Note [Panels] in csrc/panels.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import instruction_set

_LEAST_PARALLEL_WORK = 1 << 18


@functools.cache
def lanes_of(acc: torch.dtype) -> int:
    """Panels are transposed four samples at a time."""
    return max(instruction_set()[0] // acc.itemsize, 4)


def tile_rows(height: int) -> int:
    """The rows of a block whose sums are in registers at once."""
    return next(rows for rows in (4, 2, 1) if height % rows == 0)


def threads_for(work: int) -> int:
    return torch.get_num_threads() if work >= _LEAST_PARALLEL_WORK else 1


def with_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


def samples_fields(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()
