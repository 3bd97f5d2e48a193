"""The launcher of csrc/sum_terms.h. It checks indices as it reads them, so it needs no Axis."""

import array
import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import declarations, dtype_of, tile_for
from sparse_dispatch.lowering.kernels.cpu.terms import can_be_sorted, terms_config, terms_fields


@functools.cache
def _kernel(
    weight: torch.dtype | None, x: torch.dtype, acc: torch.dtype, tile: tuple[int, int], output: torch.dtype
) -> Kernel | None:
    config = terms_config(weight, x, acc, tile) + declarations(Output=output)
    return build("sum_terms", config, fields=15, returns=True)


def sum_terms(terms: Terms, rows: int, dtype: torch.dtype, divisor: float) -> tuple[Tensor, Tensor] | None:
    """None if it cannot, or an index is bad."""
    weight, x, threads = dtype_of(terms.weights), terms.x, torch.get_num_threads()
    if not (0 < terms.nnz < 2**31 and x.numel() and can_be_sorted(terms, rows)):
        return None
    acc = accumulation_dtype(x.dtype, weight or x.dtype)
    if (kernel := _kernel(weight, x.dtype, acc, tile_for(x.size(1), acc), dtype)) is None:
        return None
    fields, workspace = terms_fields(terms, rows, acc, threads)
    if (distinct := kernel(*fields, 0, 0, 0, threads)) < 0:
        return None
    sums, by = x.new_empty((distinct, x.size(1)), dtype=dtype), array.array("d", [divisor])
    kernel(*fields, sums.data_ptr(), by.buffer_info()[0], distinct, threads)
    return workspace[0][None, :distinct].clone(), sums
