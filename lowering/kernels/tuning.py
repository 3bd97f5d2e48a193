"""Chooses the quickest of a few ways to do the same work, by timing them, and keeps the choice on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from sparse_dispatch.lowering.kernels import disk_cache, streams
from sparse_dispatch.lowering.sources import LOWERING, digest_of

T = TypeVar("T")
_RUNS = 5
_MARGIN = 0.95  # a candidate must beat the earlier ones by more than noise

_chosen: dict[Hashable, str | None] = {}


class Timer(NamedTuple):
    hardware: str
    seconds_of: Callable[[Callable[[], object]], float]


def _cuda_seconds(device: torch.device, run: Callable[[], object]) -> float:
    stream = torch.cuda.current_stream(device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_RUNS + 1)]
    for event in events:  # the first run compiles, and is not timed
        run()
        event.record(stream)
    events[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1e3


@functools.cache
def timer_for(device: torch.device) -> Timer | None:
    """None where nothing is tuned."""
    if device.type != "cuda" or os.environ.get("SPARSE_DISPATCH_TUNE") == "0":
        return None
    return Timer(torch.cuda.get_device_name(device), functools.partial(_cuda_seconds, device))


@functools.cache
def _versions() -> tuple[str, ...]:
    import triton

    return digest_of(LOWERING / "kernels" / "triton"), str(torch.__version__), triton.__version__


def _file(timer: Timer, problem: Hashable) -> Path:
    digest = hashlib.sha256(repr((timer.hardware, problem, _versions())).encode()).hexdigest()
    return disk_cache.folder() / "choices" / digest[:32]


def _read(file: Path) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        return file.read_text()
    return None


def _write(file: Path, choice: str) -> None:
    with contextlib.suppress(OSError):  # then each process chooses for itself
        file.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            Path(scratch, file.name).write_text(choice)
            Path(scratch, file.name).replace(file)


def quickest_of(
    device: torch.device, problem: Hashable, candidates: Sequence[T], try_out: Callable[[T], object]
) -> T:
    """The first candidate is the default. `try_out` runs many times, so it must change nothing.

    While a CUDA graph is captured, only an earlier choice can replace the default. Under
    deterministic algorithms nothing does, since candidates may round differently.
    """
    if (timer := timer_for(device)) is None or torch.are_deterministic_algorithms_enabled():
        return candidates[0]
    if (key := (timer.hardware, problem)) not in _chosen:
        _chosen[key] = _read(_file(timer, problem))
    for candidate in candidates:
        if repr(candidate) == _chosen[key]:
            return candidate
    best, least = candidates[0], float("inf")
    if streams.is_capturing(device):
        return best
    try:
        for candidate in candidates:
            if (seconds := timer.seconds_of(functools.partial(try_out, candidate))) < least * _MARGIN:
                best, least = candidate, seconds
    except torch.OutOfMemoryError:  # the trials need room that the work itself may not
        _chosen[key] = repr(best)
        return best
    _chosen[key] = repr(best)
    _write(_file(timer, problem), repr(best))
    return best
