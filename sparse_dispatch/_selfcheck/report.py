"""`python -m sparse_dispatch check`: what is installed, and whether its kernels are right."""

import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from sparse_dispatch._selfcheck.cases import Variant, compare, run
from sparse_dispatch.lowering.kernels import build, cub

# A GPU gets enough rows for many programs to run at once.
_ROWS = {"cpu": 600, "cuda": 20_000}


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _program(find: Callable[[], list[str]]) -> str:
    try:
        lines = subprocess.check_output([*find(), "--version"], text=True).splitlines()
    except (build.BuildError, OSError, subprocess.CalledProcessError) as error:
        return str(error)
    return next((line for line in lines if re.search(r"\d\.\d", line)), "unknown")


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", i) for i in range(torch.cuda.device_count() * torch.cuda.is_available())]


def describe() -> Iterator[tuple[str, str]]:
    yield from (("sparse_dispatch", _version_of("sparse_dispatch")), ("Python", platform.python_version()))
    yield from (("torch", str(torch.__version__)), ("Triton", _version_of("triton")))
    yield from (("C++ compiler", _program(build.compiler)), ("nvcc", _program(lambda: [cub.nvcc()])))
    capability = torch.backends.cpu.get_cpu_capability()
    yield "CPU", f"{platform.machine()}, {capability}, {torch.get_num_threads()} threads"
    for gpu in _gpus():
        card = torch.cuda.get_device_properties(gpu)
        yield str(gpu), f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    if not _gpus():
        yield "GPU", "none"


def _first_lines(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def run_on_every_device(variants: Sequence[Variant]) -> int:
    """Returns the number of failures."""
    failures = 0
    for device in (torch.device("cpu"), *_gpus()):
        print(f"\nKernels on {device}, against the reference in float64")
        for variant in variants:
            with warnings.catch_warnings(record=True) as caught:
                try:
                    compare(variant, device, _ROWS[device.type])
                    verdict = "ok"
                except Exception as error:  # the other kernels are still worth checking
                    verdict, failures = f"FAILED: {_first_lines(error)}", failures + 1
            print(f"  {variant!s:45}{verdict}", *(f"\n    {w.message}" for w in caught), flush=True)
    return failures


def _print_usage(kernel: str, registers: int, spilled: int, details: str) -> None:
    print(f"  {kernel:38}{registers:4} registers{spilled:5} bytes spilled  {details}".rstrip(), flush=True)


def compile_triton(architecture: int, variants: Sequence[Variant]) -> int:
    """Returns the number of kernels that spill or do not compile."""
    os.environ.pop("TRITON_INTERPRET", None)
    try:
        from sparse_dispatch.lowering.kernels.triton.offline import Usage, compiling_for
    except ImportError as error:
        print(f"\nFAILED: compiling for sm_{architecture} needs Triton ({error})")
        return 1
    print(f"\nTriton kernels for sm_{architecture}")
    failures, found = 0, list[Usage]()
    with compiling_for(architecture, found.append):
        for variant in variants:
            try:
                run(variant, torch.device("cpu"))
            except Exception as error:
                print(f"  {variant} FAILED: {_first_lines(error)}")
                failures += 1
            for usage in found:
                _print_usage(usage.kernel, usage.registers, usage.spilled, f"{variant}: {usage.choices}")
            failures += sum(usage.spilled > 0 for usage in found)
            found.clear()
    return failures


def compile_cuda(architectures: Sequence[int], library: Path) -> int:
    """Returns 1 if nvcc fails. How CUB's own kernels use registers is listed, and is not ours to judge."""
    print("\nCUDA kernels")
    try:
        command = cub.command_for(*architectures)
    except build.BuildError as error:
        print(f"  skipped: {error}, so ATen's sort would run")
        return 0
    try:
        log = cub.compile_library([*command, "-Xptxas=-v"], library)
    except build.BuildError as error:
        print(f"  FAILED: {error}")
        return 1
    entries = (
        r"entry function '\S*?\d([A-Z][A-Za-z]+Kernel)\S*' for '(\w+)'.*?(\d+) bytes spill stores.*?(\d+) reg"
    )
    for kernel, target, spilled, registers in re.findall(entries, log, re.DOTALL):
        _print_usage(kernel, int(registers), int(spilled), target)
    return 0


def check(architectures: Sequence[int], variants: Sequence[Variant], runs: bool) -> int:
    """Returns the number of failures."""
    for name, value in describe():
        print(f"{name:17}{value}")
    failures = run_on_every_device(variants) if runs else 0
    failures += sum(compile_triton(architecture, variants) for architecture in architectures)
    if architectures and any(variant.name == "group" for variant in variants):
        with tempfile.TemporaryDirectory() as folder:
            failures += compile_cuda(architectures, Path(folder, "group.so"))
    print(f"\n{failures} FAILED" if failures else "\nAll passed")
    return failures
