"""The launcher of csrc/take_segments.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.reference import take_segments as reference


@functools.cache
def _kernel() -> Kernel | None:
    return build("take_segments", "", fields=7)


def take_segments(starts: Tensor, offsets: Tensor, source: Tensor, output: Tensor) -> None:
    if (kernel := _kernel()) is None:
        return reference.take_segments(starts, offsets, source, output)
    source = source.resolve_conj().resolve_neg().contiguous()
    pointers = [t.data_ptr() for t in (starts, offsets, source, output)]
    kernel(*pointers, output.nbytes // output.size(0), starts.numel(), torch.get_num_threads())
