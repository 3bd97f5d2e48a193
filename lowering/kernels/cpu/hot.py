"""Whether a specialisation is worth building yet.

Note [General kernels]
A build takes as long as thousands of small calls. So the first calls with a width and dtype take a general
form of their kernel: the narrowest tile, on operands that are widened to the accumulation type. It adds in
the same order, so no bit changes when the specialised one takes over.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from sparse_dispatch.lowering.kernels.build import Recipe, is_built

COLD_CALLS = 2
_MOST_COLD_WORK = 1 << 26  # elements; a general kernel then takes a tenth of a build's time

_hot: set[Hashable] = set()
_calls: Counter[Hashable] = Counter()


def is_hot(
    recipe: Callable[..., Recipe], key: tuple[Any, ...], width: int, work: int, counts: bool = True
) -> bool:
    """Of the kernel recipe(*key). One that is on disk costs nothing."""
    if (kernel := (recipe, key)) in _hot:
        return True
    if _calls[kernel, width] >= COLD_CALLS or work > _MOST_COLD_WORK or is_built(*recipe(*key)):
        _hot.add(kernel)
        return True
    _calls[kernel, width] += counts
    return False
