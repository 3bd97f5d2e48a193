"""What the launchers share."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime.errors import InterpreterError

ACCUMULATORS = {torch.float32: tl.float32, torch.float64: tl.float64}
WARPS = 4
_MOST_REGISTERS = 128  # left to itself, ptxas spills to save a few

Runner = Callable[[Any, int, tuple[Any, ...], dict[str, Any]], Any]

# The options of a launch whose kernel calls `require`.
ASSERTING: dict[str, Any] = {"debug": True, "sanitize_overflow": False}


class _FailedAssertion(RuntimeError):
    pass


def _require_in_python(holds: Any, problem: Any) -> None:
    """The interpreter skips `tl.device_assert`."""
    if not holds.handle.data.all():
        raise _FailedAssertion(f"device-side assertion: {getattr(problem, 'value', problem)}")


require = _require_in_python if triton.knobs.runtime.interpret else tl.device_assert


def cdiv(a: Any, b: Any) -> Any:
    """Triton's own takes microseconds."""
    return (a + (b - 1)) // b


def vector_of(*sizes: Any) -> int:
    """The most elements, up to a vector's worth, that divide these widths and strides."""
    return math.gcd(8, *sizes) if all(type(size) is int for size in sizes) else 1


@triton.jit
def in_vectors(size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The same number. By itself, Triton loads vectors only where it is a multiple of 16."""
    return size // VECTOR * VECTOR


def _run(kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    try:
        return kernel[(programs,)](*arguments, **options)
    except InterpreterError as error:
        cause: Any = error
        while isinstance(cause, InterpreterError):
            cause = cause.__cause__
        raise cause if isinstance(cause, _FailedAssertion) else error from None


_runners: list[Runner] = [_run]


@contextlib.contextmanager
def launching_with(runner: Runner) -> Iterator[Runner]:
    """For checks that list or compile the kernels, in all threads. Yields the runner that it replaces."""
    _runners.append(runner)
    try:
        yield _runners[-2]
    finally:
        _runners.pop()


def _is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch.cuda.current_device()


def _launched(kernel: Any, device: torch.device, programs: int, arguments: Any, constants: Any) -> Any:
    """Triton launches on the current device, which need not be that of the operands."""
    if type(programs) is int and not programs:
        return None
    options = {"num_warps": WARPS, "maxnreg": _MOST_REGISTERS, "enable_fp_fusion": True, **constants}
    if _is_current(device):
        return _runners[-1](kernel, programs, arguments, options)
    with torch.cuda.device(device):
        return _runners[-1](kernel, programs, arguments, options)


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
    _launched(kernel, device, programs, arguments, constants)


def repeated_launch() -> Callable[..., None]:
    """A `launch` for calls that differ only in their tensors' addresses, and not in those modulo 16.

    Triton takes longer to find the compiled kernel for some arguments than to launch it.
    """
    known: list[tuple[Callable[..., None], list[Any]]] = []

    def again(kernel: Any, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
        is_usual = len(_runners) == 1 and _is_current(device)
        if known and is_usual:
            run, last = known[0]
            return run(*arguments, *last)
        compiled = _launched(kernel, device, programs, arguments, constants)
        if is_usual and isinstance(compiled, CompiledKernel):  # the interpreter has none
            last = [constants[name] for name in kernel.arg_names[len(arguments) :]]
            known.append((compiled[(programs, 1, 1)], last))

    return again
