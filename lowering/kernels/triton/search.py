"""Binary search, with which a program finds the rows of an equal share of the entries."""

import triton
import triton.language as tl

POSITIONS = 512  # that one program takes


@triton.jit
def positions(COUNT: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)


@triton.jit
def last_not_above(array: tl.tensor, length: tl.tensor, values: tl.tensor) -> tl.tensor:
    """0 where all are above. It reads array[1:length] at most, even if that is not sorted."""
    found = tl.zeros(values.shape, tl.int64)
    while length > 1:
        half = length // 2
        found = tl.where(tl.load(array + found + half) <= values, found + half, found)
        length -= half
    return found
