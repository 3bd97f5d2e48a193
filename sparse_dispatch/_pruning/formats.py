"""Which format is quickest for a weight, and the weight in that format."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.layout import BSR, CSR
from sparse_dispatch._core.pattern import Block, Pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.kernels.cpu.packed_linear import TILE_SIDE
from sparse_dispatch.lowering.torch_internals import has_amx, has_paired_products

Sides = tuple[int, int]  # of a block, along the outputs and along the inputs
SINGLE = (1, 1)
_SIDES = (64, 32, 16, 8, 4)


class Thresholds(NamedTuple):
    """The share of zeros from which a format is no slower than dense, at any number of rows."""

    single: float
    blocks: float
    least_side: int


_CPU = Thresholds(0.45, 0.4, 4)
# Hardware for half precision makes dense products harder to beat. AMX in bfloat16 was measured, and the
# others follow from nominal rates.
_PAIRED = Thresholds(0.75, 0.7, 4)
_AMX = {torch.bfloat16: Thresholds(0.89, 0.5, TILE_SIDE), torch.float16: Thresholds(0.95, 0.95, 4)}
_GPU = Thresholds(0.99, 0.85, 16)


def thresholds_for(weight: Tensor) -> Thresholds:
    if not weight.is_cpu:
        return _GPU
    if has_amx(weight.dtype):
        return _AMX[weight.dtype]
    return _PAIRED if has_paired_products(weight.dtype) else _CPU


def _in_blocks(x: Tensor, sides: Sides) -> Tensor:
    return x.reshape(x.size(0) // sides[0], sides[0], x.size(1) // sides[1], sides[1]).transpose(1, 2)


def _longest_run(kept: Tensor, least: int) -> int:
    """The largest side such that each band of so many rows keeps the same columns."""
    for side in _SIDES:
        if side >= least and len(kept) % side == 0:
            bands = kept.unflatten(0, (-1, side))
            if all(torch.equal(bands[:, 0], bands[:, row]) for row in range(1, side)):
                return side
    return 1


def block_sides(kept: Tensor, least: int) -> Sides:
    """The largest blocks that are each kept or pruned whole. A stored zero would be trained."""
    height = _longest_run(kept, least)
    breadth = _longest_run(kept[::height].t(), least) if height > 1 else 1
    return (height, breadth) if breadth > 1 else SINGLE


def is_two_of_four(kept: Tensor) -> bool:
    return kept.size(1) % 4 == 0 and bool((kept.unflatten(1, (-1, 4)).sum(2) <= 2).all())


def compressed(dense: Tensor, kept: Tensor, sides: Sides, outputs_dim: int) -> SparseTensor:
    """Whichever way the layer stores its weight, each output's entries lie together."""
    dense, kept = (x.t() if outputs_dim else x for x in (dense, kept))
    stored = kept[:: sides[0], :: sides[1]]
    dtype = index_dtype(math.prod(stored.shape))
    offsets = torch.nn.functional.pad(stored.sum(1).cumsum(0), (1, 0)).to(dtype)
    ids = stored.nonzero()[:, 1].to(dtype).contiguous()
    layout, block = (CSR, None) if sides == SINGLE else (BSR, Block(*sides))
    pattern = Pattern.compressed(layout, dense.shape, offsets, ids, True, block)
    values = _in_blocks(dense.detach(), sides)[stored].flatten()
    return from_values((pattern.permuted((1, 0)) if outputs_dim else pattern).owned(), values)


def stored_positions(weight: SparseTensor) -> Tensor:
    ones = torch.ones_like(weight._stored, dtype=torch.bool)
    return from_values(weight._pattern, ones).to_dense()
