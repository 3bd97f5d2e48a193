"""Memory for messages. On the CPU, the page faults of a fresh buffer cost more than sending it."""

import threading

import torch
from torch import Tensor

from sparse_dispatch.distributed._torch_internals import has_views

_SMALLEST, _LARGEST, _MOST_KEPT = 1 << 16, 1 << 26, 2

_kept: list[Tensor] = []
_lock = threading.Lock()


def message_buffer(size: int, device: torch.device) -> Tensor:
    """Of bytes, at the start of its storage. Its memory is used again once no view of it is left."""
    if device.type != "cpu" or not _SMALLEST <= size <= _LARGEST:
        return torch.empty(size, dtype=torch.uint8, device=device)
    with _lock, torch.inference_mode(False):
        buffer = next((x for x in _kept if len(x) >= size and not has_views(x)), None)
        if buffer is None:
            buffer = torch.empty(size + size // 4, dtype=torch.uint8, device=device)  # sizes vary by step
            _kept[:] = [buffer, *_kept][:_MOST_KEPT]
        return buffer[:size]
