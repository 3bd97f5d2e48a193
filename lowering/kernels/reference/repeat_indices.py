"""repeat_indices in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def repeat_indices(
    sources: Sequence[Tensor | None], steps: Sequence[int], sizes: Sequence[int], output: Tensor
) -> None:
    for row, source, step, size in zip(output, sources, steps, sizes, strict=True):
        ids = torch.arange(size, device=output.device) if source is None else source
        row.view(-1, size, step).copy_(ids[:, None])
