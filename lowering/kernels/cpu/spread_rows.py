"""The launcher of csrc/spread_rows.h, which checks the indices as it reads them."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import are_lists, declarations
from sparse_dispatch.lowering.limits import fits
from sparse_dispatch.lowering.torch_internals import empty_on_cpu


@functools.cache
def spread_kernel(band: int, dtypes: tuple[torch.dtype, ...]) -> Kernel | None:
    types = dict(zip(("Offset", "Index", "Order", "Weight", "Acc"), dtypes, strict=True))
    return build("spread_rows", declarations(**types, kRows=band), fields=10, returns=True)


def csr_to_dense(offsets: Tensor, ids: Tensor, values: Tensor, rows: int, columns: int) -> Tensor | None:
    """None if they do not suit, or an index is bad."""
    dtype, nnz = values.dtype, ids.numel()
    if dtype not in (torch.float32, torch.float64) or not (
        are_lists(offsets, ids, rows) and values.is_contiguous()
    ):
        return None
    if values.shape != (nnz,) or not columns or not fits(rows * columns * dtype.itemsize, values.device):
        return None
    if (kernel := spread_kernel(1, (offsets.dtype, ids.dtype, offsets.dtype, dtype, dtype))) is None:
        return None
    dense = empty_on_cpu((rows, columns), (columns, 1), dtype)
    addresses = offsets.data_ptr(), ids.data_ptr(), 0, values.data_ptr(), dense.data_ptr()
    return dense if kernel(*addresses, 0, rows, columns, nnz, torch.get_num_threads()) else None
