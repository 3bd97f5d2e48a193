"""tile_mask: reads a dense mask in each call, so that any change of it counts; see Note [Tiled masks].

It returns the words, and three counts: the entries that are set, the words that are not zero, and whether an
added mask holds more than zeros where it is set. Where a sample of the tiles shows more than `most_share` of
the mask to need work, it reads no further, and the counts are negative. The operators that take its results
then call the dense kernel. They are for the CPU alone: on a GPU the host would have to wait for the counts.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost import choices, zeros
from sparse_dispatch.lowering.cost.formula import cost_of, streaming
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.cpu import tile_mask as cpu
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import is_readable

_SAMPLED = 31  # one tile in so many; a prime, which the length of a batch's matrices is unlikely to share


def as_4d(mask: Tensor) -> Tensor:
    mask = mask if mask.stride(-1) == 1 else mask.clone(memory_format=torch.contiguous_format)
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]


def _new_results(mask: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = (*[1] * (4 - mask.dim()), *mask.shape)
    words = mask.new_empty((*batch, (rows + cpu.ROWS - 1) // cpu.ROWS, columns), dtype=torch.int32)
    return words, mask.new_empty(3, dtype=torch.int64)


def _implementation(mask: Tensor, is_added: bool, most_share: float) -> tuple[Tensor, Tensor]:
    if not 2 <= mask.dim() <= 4:
        raise OperandError(f"tile_mask: a mask must have 2 to 4 dimensions, not {mask.dim()}")
    (words, counts), mask = _new_results(mask), as_4d(mask)
    tiles, share = words.numel() // max(words.size(3), 1), 1.0
    for step in (min(_SAMPLED, tiles), 1) if tiles > 1 else (1,):
        if not (mask.is_cpu and mask.numel() and cpu.tile_mask(mask, is_added, step, words, counts)):
            break
        entries, used, _ = counts.tolist()
        share = (used / words.numel() if is_added else entries / mask.numel()) * tiles / (tiles // step)
        if share > most_share:
            break
    skips = share <= most_share and share < 1
    remark = f"{zeros.percent(share)} of the work is left, and {zeros.percent(most_share)} may be"
    choices.tell(choices.Choice("mask", zeros.SKIPPED if skips else zeros.COMPUTED, {}, remark=remark))
    return words, counts if skips else counts.fill_(-1)


OPERATOR = define(
    "tile_mask(Tensor mask, bool is_added, float most_share) -> (Tensor, Tensor)",
    _implementation,
    _new_results,
    needs_host=True,
)
cost_of(OPERATOR)(streaming)


def count_or(whole: int, counts: Tensor, place: int) -> int:
    """For a cost formula: one of the counts, or `whole` if the dense kernel runs."""
    return whole if not is_readable(counts) or counts[place] < 0 else int(counts[place])
