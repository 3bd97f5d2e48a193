"""Refuses a result that cannot fit, before the allocator, or the kernel's OOM killer, has to."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from sparse_dispatch.lowering.errors import SizeError

_ALWAYS_FITS = 1 << 28  # bytes; asking the system for less would cost more than it tells
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_of(device: torch.device) -> float:
    """The most bytes that this process could ever hold there."""
    if device.type != "cpu":
        return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
    limits = [math.inf]
    with contextlib.suppress(ImportError, AttributeError, ValueError):  # not on every system
        import resource

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        limits += [cap for cap in caps if cap != resource.RLIM_INFINITY]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def fits(size: int, device: torch.device) -> bool:
    """A compiler's symbolic size does."""
    return not isinstance(size, int) or size < _ALWAYS_FITS or size <= memory_of(device)


def require_room(name: str, what: str, size: int, device: torch.device) -> None:
    if not fits(size, device):
        raise SizeError(
            f"{name}: {what} would take {size / 2**30:,.1f} GiB, but there are only "
            f"{memory_of(device) / 2**30:,.1f} GiB on {device}"
        )


def require_countable(shape: Sequence[int]) -> None:
    if all(isinstance(size, int) for size in shape) and math.prod(shape) >= 2**63:
        raise SizeError(
            f"the shape {tuple(shape)} has {math.prod(shape):,} elements, and torch counts to 2**63"
        )
