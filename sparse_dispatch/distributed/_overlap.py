"""How far the keys of the ranks overlap, from a few numbers in each header.

Each rank sends the smallest hashes of its keys. The smallest of them all are those of the union, and the
more keys that has, the smaller they are.
"""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

_RANGE = 1 << 62


def hashes(keys: Tensor) -> Tensor:
    """Of each column, spread evenly even if the keys are not."""
    mixed = keys.new_zeros(keys.size(1)).long()
    for row in keys:
        mixed = (mixed + row + 1) * 0x2545F4914F6CDD1D
        mixed = (mixed ^ (mixed >> 31)) * 0x1C69B3F74AC4AE35
    return (mixed >> 2) & (_RANGE - 1)


def sketch_size(ranks: int) -> int:
    """It gives the union to within about a fifth. Between two ranks, overlap never changes the choice."""
    return 32 if ranks > 2 else 0


def empty_sketch(size: int) -> list[int]:
    return [_RANGE] * size


def sketch(keys: Tensor, size: int, count: Tensor | None) -> Tensor:
    """What goes at the start of an empty one. Keys after the first `count` are padding."""
    mixed = hashes(keys)
    if count is not None:
        mixed = mixed.where(torch.arange(len(mixed), device=keys.device) < count, _RANGE)
    return mixed.topk(min(size, len(mixed)), largest=False).values


def union_size(sketches: Sequence[Sequence[int]], counts: Sequence[int]) -> float:
    size = len(sketches[0])
    if not size:
        return sum(counts)
    smallest = heapq.nsmallest(size, set[int]().union(*sketches) - {_RANGE})
    estimate = len(smallest) if len(smallest) < size else (size - 1) * _RANGE / smallest[-1]
    return min(max(estimate, *counts), sum(counts))
