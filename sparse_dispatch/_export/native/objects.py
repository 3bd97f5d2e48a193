"""Compiles recorded functions, their kernels and the runtime into object files."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from sparse_dispatch._export.native.function import Function
from sparse_dispatch.lowering.kernels.build import compile_with, compiler, flags_for

PLAIN_FLAGS = (
    "-std=c++20",
    "-O1",
    "-fPIC",
    "-fvisibility=hidden",
    f"-I{Path(torch.__file__).parent / 'include'}",
)
Unit = tuple[str, Sequence[str]]  # a source and its flags


def _runtime(name: str, *flags: str) -> Unit:
    return f'#include "package/{name}.cpp"', (*PLAIN_FLAGS, *flags)


def units_of(functions: Iterable[Function], most_axes: int) -> list[Unit]:
    distinct = {function.name: function for function in functions}.values()
    kernels = {name: source for function in distinct for name, source in function.kernels.items()}
    lines = ["#include <cmath>", '#include "package/runtime.h"', "using namespace sd::package;"]
    lines.append(f"const int64_t sd::package::kMostAxes = {most_axes};")
    lines += [f'extern "C" int {name}(const void*);' for name in kernels]
    lines += [f"{function.declaration} {{\n{function.body}\n}}" for function in distinct]
    source = "\n".join(lines)
    units = [_runtime("aten")] if "call_aten(" in source else []
    units += [(source, PLAIN_FLAGS), _runtime("tensors")]
    units += [_runtime("axis", *flags_for(""))] * bool(distinct)
    return units + [(kernel, flags_for(kernel)) for kernel in kernels.values()]


def compile_units(units: Sequence[Unit], folder: Path) -> list[Path]:
    def compiled(number: int, unit: Unit) -> Path:
        target = folder / f"sparse_dispatch_{number}.o"
        compile_with(compiler(), f"{target.stem}.cpp", unit[0], ["-c", *unit[1]], target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compiled, range(len(units)), units))
