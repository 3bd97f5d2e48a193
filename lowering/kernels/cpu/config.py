"""The parts of a kernel's Config that the CPU kernels share."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.kernels.build import CPP_TYPES, instruction_set

# AVX2 has 16 vector registers, and a tile must leave some for the weight and the epilogue.
MOST_VECTORS = 8
BLOCK = 2048  # see Note [Long rows]
TASKS_PER_THREAD = 16  # as in runtime.h
# Takes weights and an operand like those that it was prepared for. None if an index is bad.
PreparedProduct = Callable[[Tensor, Tensor], Tensor | None]


@functools.lru_cache(maxsize=1024)
def lanes_for(width: int, acc: torch.dtype) -> int:
    """The widest vector that fits in a row."""
    return min(instruction_set()[0] // acc.itemsize, 1 << (width.bit_length() - 1))


@functools.lru_cache(maxsize=1024)
def tile_for(width: int, acc: torch.dtype) -> tuple[int, int]:
    """Lanes and vectors of the fewest equal tiles that cover a row; see Note [Tiles]."""
    lanes = lanes_for(width, acc)
    vectors = -(-width // lanes)
    tiles = -(-vectors // MOST_VECTORS)
    return lanes, -(-vectors // tiles)


def declarations(**members: torch.dtype | int | None) -> str:
    return " ".join(
        f"static constexpr int {name} = {value:d};"
        if isinstance(value, int)
        else f"using {name} = {CPP_TYPES[value]};"
        for name, value in members.items()
    )


def dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def are_lists(offsets: Tensor, ids: Tensor, rows: int) -> bool:
    """Whether a kernel can read a caller's own indices, which saves comparing them with a copy."""
    return (
        offsets.shape == (rows + 1,)
        and ids.dim() == 1
        and offsets.dtype in INDICES
        and ids.dtype in INDICES
        and offsets.is_cpu
        and ids.is_cpu
        and offsets.is_contiguous()
        and ids.is_contiguous()
    )
