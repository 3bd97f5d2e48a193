"""The launchers of csrc/grouped_product.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build, instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations, dtype_of
from sparse_dispatch.lowering.kernels.reference import grouped_product as reference

_WIDEST = 128  # beyond it, a call of the BLAS for each type is as fast
_PIECE = 1920  # rows of one task


@functools.cache
def _kernel(
    offset: torch.dtype,
    order: torch.dtype | None,
    dtype: torch.dtype,
    inner: int,
    columns: int,
    is_outer: bool,
) -> Kernel | None:
    if not (min(inner, columns) > 0 and max(inner, columns) <= _WIDEST):
        return None
    acc = accumulation_dtype(dtype)
    sizes = {
        "kInner": inner,
        "kColumns": columns,
        "kPiece": _PIECE,
        "kLanes": instruction_set()[0] // acc.itemsize,
    }
    config = declarations(Offset=offset, Order=order or offset, T=dtype, Acc=acc, kIsOuter=is_outer, **sizes)
    return build("grouped_product", config, 9)


def _run(types: Axis, x: Tensor, other: Tensor, output: Tensor) -> bool:
    (offsets, order), is_outer = types.grouping, other.dim() == 2
    kernel = _kernel(offsets.dtype, dtype_of(order), x.dtype, x.size(1), other.size(-1), is_outer)
    if kernel is not None:
        other = other.contiguous()
        slots = (types.nnz // _PIECE + types.size + 1) * is_outer
        partials = x.new_empty((slots, *output.shape[1:]), dtype=accumulation_dtype(x.dtype))
        arrays = map(address_of, (offsets, order, x, other, output, partials))
        kernel(*arrays, types.size, types.nnz, torch.get_num_threads())
    return kernel is not None


def grouped_product(types: Axis, x: Tensor, weights: Tensor, output: Tensor) -> None:
    if not _run(types, x, weights, output):
        reference.grouped_product(types, x, weights, output)


def grouped_outer(types: Axis, x: Tensor, y: Tensor, output: Tensor) -> None:
    if not _run(types, x, y, output):
        reference.grouped_outer(types, x, y, output)
