"""The sizes of a packed pattern; see Note [Packed patterns] in csrc/packed_pattern.h. They count blocks."""

from typing import Any

import torch

from sparse_dispatch.lowering.torch_internals import surely

HEADER = 4
_MOST_COLUMNS, _MOST_POSITIONS, _LONGEST_SIDE = 1 << 16, (1 << 31) - 1, 1024


def bitmask_words(rows: Any, columns: Any, count: Any) -> Any:
    """It is of use only if that is enough for every position."""
    return torch.sym_min(rows * ((columns + 31) // 32), count // 8)


def packed_words(rows: Any, columns: Any, count: Any) -> Any:
    return HEADER + rows + 1 + (count + 1) // 2 + bitmask_words(rows, columns, count)


def can_pack(rows: Any, columns: Any) -> bool:
    return surely(columns <= _MOST_COLUMNS) and surely(rows * columns <= _MOST_POSITIONS)


def has_kernel(height: int, breadth: int) -> bool:
    return height == breadth == 1 or all(
        side % 4 == 0 and 0 < side <= _LONGEST_SIDE for side in (height, breadth)
    )
