"""x @ W.T for a W with so many entries that multiplying its zeros too is quicker.

W is spread into zeros a slab of rows at a time (csrc/spread_rows.h), and `block_linear` takes the slab as
full blocks. Unlike a BLAS, that gives the same bits with any number of threads.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.cpu.block_linear import block_linear
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, address_of
from sparse_dispatch.lowering.kernels.cpu.spread_rows import spread_kernel

MOST_COLUMNS = 1 << 14
SLAB_ELEMENTS = 1 << 22
_BAND = 4


@functools.lru_cache(maxsize=64)
def _every_block(bands: int, pieces: int) -> tuple[Axis, Axis]:
    ids = torch.arange(bands * pieces + 1, dtype=torch.int32, device="cpu")
    row = Axis(ids[::pieces].contiguous(), bands, bands * pieces, ids.device, compressed=True)
    return row, Axis(ids[:-1] % pieces, pieces, bands * pieces, ids.device)


def dense_linear(row: Axis, col: Axis, weights: Tensor, x: Tensor, acc: torch.dtype, output: Tensor) -> bool:
    """Declines if `x` holds NaN or infinity, which a zero would spread where an absent entry does not."""
    (offsets, order), index = row.grouping, row.grouped_ids(col)
    assert index is not None
    kernel = spread_kernel(
        _BAND, (*[t.dtype for t in (offsets, index, offsets if order is None else order, weights)], acc)
    )
    if kernel is None or not all(bound.isfinite() for bound in (x.t() if x.stride(0) == 1 else x).aminmax()):
        return False
    pieces = -(-col.size // BLOCK)  # see Note [Long rows]
    breadth = -(-col.size // pieces)
    columns = pieces * breadth
    x = x if columns == col.size else F.pad(x, (0, columns - col.size))
    most_bands = min(SLAB_ELEMENTS // (columns * _BAND), -(-row.size // _BAND))
    slab = x.new_empty((most_bands * pieces, breadth, _BAND), dtype=acc)
    addresses = [*map(address_of, (offsets, index, order, weights, slab))]
    for first in range(0, row.size, most_bands * _BAND):
        part = output[:, first : first + most_bands * _BAND]
        kernel(*addresses, first, part.size(1), columns, row.nnz, torch.get_num_threads())
        bands = -(-part.size(1) // _BAND)
        blocks = slab[: bands * pieces].mT
        block_linear(*_every_block(bands, pieces), blocks, x, None, acc, part)
    return True
