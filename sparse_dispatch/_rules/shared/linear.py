"""A sparse matrix as the weight of a layer: the products that `block_linear` serves."""

import math

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import values_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.primitives.block_linear import block_linear
from sparse_dispatch.lowering.torch_internals import surely

# Beyond this a panel leaves the cache, and single entries need the prefetching of `segment_reduce`.
_MOST_FEATURES = 1 << 15
_MOST_OUTPUTS = 1 << 18  # as many as a vocabulary has


def suits_layer(a: SparseTensor, x: Tensor, dim: int, takes_vectors: bool = False) -> bool:
    """For single entries, `segment_reduce` is better where it need not transpose `x`."""
    pattern = a._pattern
    if x.dtype not in FLOATS:
        return False
    fits = dim == -1 and (takes_vectors or x.dim() > 1) and surely(x.size(-1) <= _MOST_FEATURES)
    return pattern.block is not None or (fits and all(surely(n <= _MOST_OUTPUTS) for n in pattern.shape))


def as_layer(
    a: SparseTensor, transposed: bool, x: Tensor, dim: int, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The matrix `a`, or its transpose, applied to dimension `dim` of `x`, which is -1 or -2."""
    pattern = a._pattern
    height, breadth, by_column = pattern.block or (1, 1, False)
    sides = (breadth, height) if by_column else (height, breadth)
    blocks = values_of(a).view(pattern.index_count, *sides)
    entries = pattern.stored_entries(blocks, x, bias)
    blocks = blocks.mT if by_column != transposed else blocks
    entries, outputs = (entries.transposed(), pattern.shape[1]) if transposed else (entries, pattern.shape[0])
    if x.dim() == 2 and dim == -2:
        return block_linear(entries, blocks, x.t(), bias, outputs, True, dtype).t()
    if x.dim() == 2:
        return block_linear(entries, blocks, x, bias, outputs, False, dtype)
    is_last = dim == -1 or x.dim() == 1
    x = x if is_last else x.mT
    flat = x.reshape(math.prod(x.shape[:-1]), x.size(-1))
    result = block_linear(entries, blocks, flat, bias, outputs, False, dtype).view(*x.shape[:-1], outputs)
    return result if is_last else result.mT.contiguous()
