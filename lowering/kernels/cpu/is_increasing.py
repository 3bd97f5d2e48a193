"""The launcher of csrc/is_increasing.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations, dtype_of


@functools.cache
def _kernel(dims: int, ids: torch.dtype, offsets: torch.dtype | None) -> Kernel | None:
    return build(
        "is_increasing", declarations(Id=ids, Offset=offsets, kDims=dims), 2 * dims + 4, returns=True
    )


def is_increasing(ids: Sequence[Tensor], sizes: Sequence[int], offsets: Tensor | None) -> bool:
    """Of equally long lists of ids, or of one within each row. False if the kernel cannot be built."""
    dtype = ids[0].dtype
    if any(t.dtype != dtype for t in ids):
        ids, dtype = [t.long() for t in ids], torch.int64
    if (kernel := _kernel(len(ids), dtype, dtype_of(offsets))) is None:
        return False
    arrays = [t if t is None else t.contiguous() for t in (*ids, offsets)]
    rows = 0 if offsets is None else offsets.numel() - 1
    return bool(kernel(*map(address_of, arrays), *sizes, ids[0].numel(), rows, torch.get_num_threads()))
