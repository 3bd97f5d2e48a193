"""Times contenders side by side, after checking that they agree."""

import argparse
import gc
import itertools
import os
import platform
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import sparse_dispatch as sd

OURS = "sparse_dispatch"

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler would print between the lines

Contenders = Mapping[str, Callable[[], Any]]


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


class Workload(NamedTuple):
    contenders: Contenders
    operands: Sequence[Tensor | int]  # what a call must read, or a number of bytes
    comparable: Callable[[str, Any], Iterable[Any]] = lambda _, result: _as_list(result)
    tolerance: float = 1e-3


class Comparison(NamedTuple):
    """make(scale, with_peers) builds the workload at `scale` times its size."""

    name: str
    make: Callable[[int, bool], Workload]
    target: float | None = None  # the least speed-up


class Line(NamedTuple):
    """Of the report. Times are in seconds, and all else in bytes."""

    name: str
    target: float | None
    times: dict[str, list[float]]
    peaks: dict[str, int]
    moved: int | None


def parser(description: str | None) -> argparse.ArgumentParser:
    warnings.filterwarnings("ignore", "Sparse (... tensor support|invariant checks)")
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", type=torch.device, default="cpu")
    arguments.add_argument("--seconds", type=float, default=3, help="least time spent on each line")
    return arguments


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def check_agreement(results: Mapping[str, Iterable[Any]], tolerance: float = 1e-3) -> None:
    """Each result must lie within `tolerance` of ours, relative to the largest value."""
    for name, tensors in results.items():
        for theirs, ours in zip(tensors, results[OURS], strict=True) if name != OURS else ():
            theirs, ours = (torch.as_tensor(x).detach().cpu() for x in (theirs, ours))
            error, largest = (theirs - ours).abs().max(), ours.abs().max()
            if theirs.shape != ours.shape or not error <= tolerance * largest:
                raise AssertionError(f"{name} disagrees by {error:.3g}, in values of up to {largest:.3g}")


def seconds_of(function: Callable[[], Any], calls: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def fastest_peer(times: Mapping[str, Sequence[float]]) -> str:
    return min(
        (name for name in times if not name.startswith(OURS)), key=lambda x: statistics.median(times[x])
    )


def sample_times(contenders: Contenders, seconds: float, least_rounds: int = 5) -> dict[str, list[float]]:
    """The contenders have run before. They take turns, so that a slow spell of the machine hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls, deadline = dict.fromkeys(contenders, 1), time.perf_counter() + seconds
    for turn in itertools.count():
        if turn >= least_rounds and time.perf_counter() > deadline:
            break
        for name, function in contenders.items():
            times[name].append(seconds_of(function, calls[name]))
            calls[name] = max(1, int(0.01 / min(times[name])))
    return times


def median_ms(contenders: Contenders, seconds: float) -> dict[str, float]:
    for function in contenders.values():
        function()
    return {name: 1000 * statistics.median(x) for name, x in sample_times(contenders, seconds, 7).items()}


def peak_bytes(function: Callable[[], Any]) -> int:
    """The most that one call holds of what it takes from torch's allocators, and from NumPy's."""
    # The library must not notice the profiler, or it would take its slower path of separate operators.
    unnoticed = mock.patch("torch.autograd.profiler._is_profiler_enabled", False)
    with torch.profiler.profile(profile_memory=True) as profile, unnoticed:
        tracemalloc.start()
        function()
        by_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(by_numpy, *itertools.accumulate(changes, initial=0))


def bytes_of(x: Tensor | int | None) -> int:
    if not sd.is_sparse(x):
        return x.nbytes if isinstance(x, Tensor) else x or 0
    a = sd.wrap(x)
    return sum(t.nbytes for t in (a._stored, *a._pattern.index_parts))


def bytes_moved(work: Workload, result: Any) -> int:
    """Each operand and each result counts once, so no code could move less."""
    return sum(map(bytes_of, [*work.operands, *_as_list(result)]))


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second, by the quickest of several copies that fit in no cache."""
    source = torch.ones(1 << 28 if device.type == "cuda" else 1 << 26, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / min(sample_times({"copy": lambda: target.copy_(source)}, 1)["copy"])


def measure(comparison: Comparison, seconds: float) -> Line:
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    work, compared = comparison.make(1, True), {}
    for name, function in work.contenders.items():
        compared[name] = list(work.comparable(name, result := function()))
        if name == OURS:
            moved = bytes_moved(work, result)
    check_agreement({name: x for name, x in compared.items() if x}, work.tolerance)
    del compared, result
    # A peer that takes twice as long as another, twice, is timed no further.
    first = sample_times(work.contenders, 0, 2)
    limit = 2 * min(first[fastest_peer(first)])
    close = {name: f for name, f in work.contenders.items() if name == OURS or min(first[name]) < limit}
    times = sample_times(close, seconds)
    peaks = {name: peak_bytes(close[name]) for name in (fastest_peer(times), OURS)}
    return Line(comparison.name, comparison.target, first | times, peaks, moved)
