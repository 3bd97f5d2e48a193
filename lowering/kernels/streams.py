"""What the launchers need to know of CUDA streams and graphs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def lasting_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies that may outlive the operator. Not for use during a capture.

    While Inductor warms a CUDA graph up, all that its thread allocates comes from the graph's pool, where
    only the graph's outputs may stay. So another thread allocates these.
    """
    stream = current_stream(tensors[0].device)

    def allocate() -> list[Tensor]:
        if stream is not None:  # not restored, which would wake the first GPU
            torch.cuda.set_stream(stream)
        return [torch.empty_like(t) for t in tensors]

    with ThreadPoolExecutor(1) as thread:
        copies = thread.submit(allocate).result()
    return [copy.copy_(t) for copy, t in zip(copies, tensors, strict=True)]
