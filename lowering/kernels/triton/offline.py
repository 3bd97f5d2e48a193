"""Compiles what the launchers would launch, for a GPU that need not be there."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from sparse_dispatch.lowering.kernels.select import on_cpu_use
from sparse_dispatch.lowering.kernels.triton.launch import launching_with
from sparse_dispatch.lowering.torch_internals import watching_operators


class Usage(NamedTuple):
    kernel: str
    choices: str
    registers: int
    spilled: int  # bytes


class _Driver:
    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps compiled kernels apart by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.architecture, 32)


def _resources(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return int(registers), int(stack)


def _zero_what_is_new(name: str, arguments: Any, call: Callable[[], Any]) -> Any:
    """No kernel will fill these, and torch may go on to index with them."""
    return call().zero_() if "empty" in name else call()


@contextlib.contextmanager
def compiling_for(architecture: int, report: Callable[[Usage], None]) -> Iterator[None]:
    """Results on CPU tensors mean nothing within this. The process cannot use a real GPU afterwards."""
    seen = set()

    def compile_only(kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        compiled = kernel.warmup(*arguments, grid=(programs,), **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            choices = [f"{k}={v}" for k, v in options.items() if k.isupper() and isinstance(v, int | str)]
            report(Usage(kernel.__name__, " ".join(choices), *_resources(compiled.asm["cubin"])))

    triton.runtime.driver.set_active(_Driver(architecture))
    with on_cpu_use("triton"), launching_with(compile_only), watching_operators(_zero_what_is_new):
        yield
