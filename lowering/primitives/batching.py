"""What the primitives' rules for `torch.func.vmap` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def one_at_a_time(
    function: Callable[..., Any], info: Any, dims: Sequence[Any], arguments: Sequence[Any]
) -> Any:
    """The results for each member of the batch, stacked in front."""
    results = [
        function(*(x if dim is None else x.select(dim, i) for x, dim in zip(arguments, dims, strict=True)))
        for i in range(info.batch_size)
    ]
    if isinstance(results[0], tuple):
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))
    return torch.stack(results)
