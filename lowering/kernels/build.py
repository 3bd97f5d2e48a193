"""Builds a specialisation of a C++ kernel on first use.

A kernel is a struct template in csrc/<name>.h, whose fields are all 8 bytes wide and whose `run()` does the
work. It is specialised by a `Config` struct, given here as text.
"""

import ctypes
import os
import shlex
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from sparse_dispatch.lowering.errors import warn_once
from sparse_dispatch.lowering.kernels.disk_cache import load_cached, path_of
from sparse_dispatch.lowering.sources import CSRC

Kernel = Callable[..., int]
Recipe = tuple[str, str, int, bool]  # the arguments of `build`

CPP_TYPES: dict[torch.dtype | None, str] = {
    None: "void",
    torch.bool: "sd::Bool",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "sd::Half",
    torch.bfloat16: "sd::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_INSTRUCTION_SETS = {
    "AVX2": (32, _AVX2),
    "AVX512": (64, (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")),
}
_BY_SLEEF = ("exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid", "sin", "cos")
_TORCH = Path(torch.__file__).parent


class BuildError(Exception):
    pass


def instruction_set() -> tuple[int, tuple[str, ...]]:
    """The bytes in a vector and the compiler's flags, for the instructions that torch itself uses here."""
    return _INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), (16, ()))


def compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CXX is {chosen[0]}, which was not found" if chosen else "no C++ compiler was found")


def flags_for(source: str) -> list[str]:
    flags = ["-std=c++17", "-O3", "-shared", "-fPIC", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
    flags += instruction_set()[1]
    if sys.platform != "darwin":  # Apple's compiler has no OpenMP
        flags.append("-fopenmp")
    if "kLanes" in source:  # vectorised by hand; what is left scalar is slower with gathers
        flags.append("-fno-tree-vectorize")
    if "Half" in source or "float16" in source:  # older compilers lack the type behind it
        flags.append("-DSD_HALF_TYPES")
    if any(f"op::{name}(" in source for name in _BY_SLEEF):
        flags += ["-DSD_SLEEF", f"-L{_TORCH / 'lib'}", "-ltorch_cpu"]
    return flags


def compile_with(program: Sequence[str], name: str, source: str, flags: Sequence[str], library: Path) -> str:
    """Writes the source beside the library. Returns the compiler's messages."""
    (source_file := library.with_name(name)).write_text(source)
    command = [*program, str(source_file), f"-I{CSRC}", *flags, "-o", str(library)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode or not library.exists():
        raise BuildError(f"{command[0]} failed ({result.stderr.strip()[-1000:] or result.returncode})")
    return result.stderr


def compile_source(source: str, flags: Sequence[str], library: Path) -> None:
    compile_with(compiler(), "kernel.cpp", source, flags, library)


def _inputs(source: str) -> object:
    return source, flags_for(source), os.environ.get("CXX")


def _load(source: str, name: str) -> ctypes.CDLL:
    return load_cached(
        name, _inputs(source), lambda library: compile_source(source, flags_for(source), library)
    )


def _warn_no_kernels(cause: Exception) -> None:
    warn_once(
        "compiler",
        f"cannot build the CPU kernels: {cause}. The slower reference path runs instead. "
        "Install g++ or clang++, or point CXX at a C++ compiler.",
    )


def has_compiler() -> bool:
    """Warns if not."""
    try:
        compiler()
    except BuildError as error:
        _warn_no_kernels(error)
        return False
    return True


def kernel_source(name: str, config: str, fields: int, returns: bool = False) -> str:
    template = f"sd::{name.title().replace('_', '')}<Config>"
    return f"""#include "pointwise.h"
#include "{name}.h"
struct Config {{ {config} }};
static_assert(sizeof({template}) == {8 * fields});
extern "C" __attribute__((visibility("default"))) int run(const void* fields) {{
  {template} kernel;
  std::memcpy(&kernel, fields, sizeof kernel);
  return {"kernel.run()" if returns else "kernel.run(), 0"};
}}
"""


def is_built(name: str, config: str, fields: int, returns: bool) -> bool:
    return os.path.exists(path_of(name, _inputs(kernel_source(name, config, fields, returns))))


def build(name: str, config: str, fields: int, returns: bool = False) -> Kernel | None:
    """A function that takes the kernel's fields as integers; None, with a warning, if it can't be built."""
    try:
        run = _load(kernel_source(name, config, fields, returns), name).run
    except (BuildError, OSError) as error:
        _warn_no_kernels(error)
        return None
    pack = struct.Struct(f"{fields}q").pack
    return lambda *values: run(pack(*values))
