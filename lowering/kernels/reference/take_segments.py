"""take_segments in plain torch."""

import torch
from torch import Tensor


def spell_out(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Every position in the ranges of these starts and lengths: the number of its range, and itself."""
    lengths = lengths.long()
    owners = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    return owners, torch.arange(len(owners), device=owners.device).add_(shifts[owners])


def take_segments(starts: Tensor, offsets: Tensor, source: Tensor, output: Tensor) -> None:
    output.copy_(source[spell_out(starts, offsets.diff())[1]])
