"""Times contenders side by side, after checking that they agree."""

import argparse
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

OURS = "sparse_dispatch"

Contenders = Mapping[str, Callable[[], Any]]


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--device", type=torch.device, default="cpu")
    arguments.add_argument("--seconds", type=float, default=3, help="least time spent on each line")
    return arguments


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def check_agreement(results: Mapping[str, Iterable[Any]], tolerance: float = 1e-3) -> None:
    """Each result must lie within `tolerance` of ours, relative to the largest value."""
    for name, tensors in results.items():
        for theirs, ours in zip(tensors, results[OURS], strict=True):
            theirs, ours = torch.as_tensor(theirs).cpu().double(), ours.cpu().double()
            torch.testing.assert_close(
                theirs,
                ours,
                rtol=0,
                atol=tolerance * ours.abs().max().item(),
                msg=lambda problem, name=name: f"{name} disagrees: {problem}",
            )


def _seconds(function: Callable[[], Any], calls: int) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def median_ms(contenders: Contenders, seconds: float, least_rounds: int = 7) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine hits them all."""
    calls = {name: max(1, int(0.01 / min(_seconds(f, 1), _seconds(f, 1)))) for name, f in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    while min(map(len, times.values())) < least_rounds or time.perf_counter() < deadline:
        for name, function in contenders.items():
            times[name].append(_seconds(function, calls[name]))
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


class Allocations(NamedTuple):
    total: int
    peak: int


def allocations(function: Callable[[], Any]) -> Allocations:
    """The bytes that one call takes from torch's allocators."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return Allocations(sum(n for n in changes if n > 0), max(itertools.accumulate(changes), default=0))


class Table:
    """Markdown, printed a line at a time."""

    def __init__(self, title: str, device: torch.device, labels: list[str], peers: list[str]) -> None:
        self.names = [*peers, OURS]
        columns = [*labels, *self.names, "Speed-up"]
        print(f"\n{title}. Median ms on {describe_machine(device)}.\n")
        print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)

    def add(self, labels: list[Any], times: Mapping[str, float]) -> None:
        fastest_peer = min((ms for name, ms in times.items() if not name.startswith(OURS)), default=None)
        cells = [_digits(times[name]) if name in times else "" for name in self.names]
        ratio = f"{fastest_peer / times[OURS]:.2f}x" if fastest_peer else ""
        print(f"| {' | '.join(map(str, [*labels, *cells, ratio]))} |", flush=True)


def _digits(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}"
