"""The launchers of csrc/tile_mask.h and list_mask.h; see Note [Tiled masks]."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.build import Kernel, build, instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import declarations

ROWS = 16  # of a tile
LOWEST = -(10**9)  # a score that has this added to it, or is replaced by it, has no weight


def lowest_in(dtype: torch.dtype) -> int:
    return int(max(LOWEST, torch.finfo(dtype).min))


@functools.cache
def _tiling_kernel(dtype: torch.dtype, is_added: bool) -> Kernel | None:
    acc = torch.float32 if dtype == torch.bool else accumulation_dtype(dtype)
    lanes, lowest = instruction_set()[0] // acc.itemsize, lowest_in(dtype) if is_added else 0
    return build(
        "tile_mask", declarations(T=dtype, Acc=acc, kLanes=lanes, kIsAdded=is_added, kLowest=lowest), 12
    )


def tile_mask(mask: Tensor, is_added: bool, step: int, words: Tensor, counts: Tensor) -> bool:
    """Of every `step`th tile of a 4-D mask with whole rows. False if there is no kernel."""
    if kernel := _tiling_kernel(mask.dtype, is_added):
        arrays = mask.data_ptr(), words.data_ptr(), counts.data_ptr()
        kernel(*arrays, *mask.stride()[:3], *mask.shape, step, torch.get_num_threads())
    return kernel is not None


@functools.cache
def _listing_kernel() -> Kernel | None:
    return build("list_mask", "", 7)


def list_mask(words: Tensor, rows: int, nnz: int) -> tuple[Tensor, Tensor, Tensor] | None:
    """The offsets of the rows, and of each entry its column and its place in the flat matrix."""
    if (kernel := _listing_kernel()) is None:
        return None
    arrays = words.new_empty(rows + 1), words.new_empty(nnz), words.new_empty(nnz)
    kernel(words.data_ptr(), *(x.data_ptr() for x in arrays), rows, words.size(-1), torch.get_num_threads())
    return arrays
