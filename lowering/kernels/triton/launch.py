"""What the launchers share."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.language as tl

ACCUMULATORS = {torch.float32: tl.float32, torch.float64: tl.float64}
WARPS = 4
_MOST_REGISTERS = 128  # left to itself, ptxas spills to save a few

Runner = Callable[[Any, int, tuple[Any, ...], dict[str, Any]], None]


def _run(kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    kernel[(programs,)](*arguments, **options)


_runners: list[Runner] = [_run]


@contextlib.contextmanager
def launching_with(runner: Runner) -> Iterator[Runner]:
    """For checks that list or compile the kernels, in all threads. Yields the runner that it replaces."""
    _runners.append(runner)
    try:
        yield _runners[-2]
    finally:
        _runners.pop()


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
    """Triton launches on the current device, which need not be that of the operands."""
    if programs:
        options = {"num_warps": WARPS, "maxnreg": _MOST_REGISTERS, **constants}
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            _runners[-1](kernel, programs, arguments, options)
