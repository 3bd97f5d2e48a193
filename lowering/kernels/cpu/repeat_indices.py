"""The launcher of csrc/repeat_indices.h."""

import array
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations
from sparse_dispatch.lowering.kernels.reference import repeat_indices as reference


@functools.cache
def _kernel(dtype: torch.dtype) -> Kernel | None:
    return build("repeat_indices", declarations(Index=dtype), fields=5)


def repeat_indices(
    sources: Sequence[Tensor | None], steps: Sequence[int], sizes: Sequence[int], output: Tensor
) -> None:
    if (kernel := _kernel(output.dtype)) is None:
        return reference.repeat_indices(sources, steps, sizes, output)
    dims = array.array(
        "q", [n for dim in zip(map(address_of, sources), steps, sizes, strict=True) for n in dim]
    )
    kernel(dims.buffer_info()[0], output.data_ptr(), *output.shape, torch.get_num_threads())
