"""The launcher of csrc/scatter_product.h: a form of segment_reduce that needs no Axis."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, PreparedProduct, declarations
from sparse_dispatch.lowering.torch_internals import empty_on_cpu

_MOST_WORK = 1 << 16  # entries x width; beyond it, sharing the rows between threads pays


@functools.cache
def _kernel(row: torch.dtype, col: torch.dtype, dtype: torch.dtype, compressed: bool) -> Kernel | None:
    config = declarations(Row=row, Col=col, Acc=dtype, kCompressed=compressed)
    return build("scatter_product", config, fields=10, returns=True)


def suits_scattering(rows: int, nnz: int, x: Tensor, layout: str) -> bool:
    """By sizes alone, so that every run gives the same bits. No sum may be long; see Note [Long rows]."""
    longest = min(nnz, x.shape[0]) if layout == "csc" else nnz
    is_small = nnz * x.numel() <= _MOST_WORK * x.shape[0] or nnz < rows // 8
    return is_small and longest <= 2 * BLOCK and x.dtype in (torch.float32, torch.float64)


def prepared_scatter(
    row: Tensor, col: Tensor, layout: str, weights: Tensor, x: Tensor, rows: int
) -> PreparedProduct | None:
    """For CSC or COO, and operands that are contiguous."""
    (columns, *tail), nnz, dtype = x.shape, weights.numel(), x.dtype
    for t, length in ((row, nnz), (col, columns + 1 if layout == "csc" else nnz)):
        if not (t.shape == (length,) and t.dtype in INDICES and t.is_cpu and t.is_contiguous()):
            return None
    if (
        weights.dtype != dtype
        or not x.numel()
        or not (kernel := _kernel(row.dtype, col.dtype, dtype, layout == "csc"))
    ):
        return None
    shape, strides, sizes = (rows, *tail), (*tail, 1), (rows, columns, nnz, tail[0] if tail else 1)

    def call(weights: Tensor, x: Tensor) -> Tensor | None:
        output = empty_on_cpu(shape, strides, dtype)
        addresses = row.data_ptr(), col.data_ptr(), weights.data_ptr(), x.data_ptr(), output.data_ptr()
        return output if kernel(*addresses, *sizes, torch.get_num_threads()) else None

    return call
