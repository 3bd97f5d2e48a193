"""Builds and launches csrc/group.cu, on torch's current stream and with torch's memory."""

import ctypes
import functools
import os
import shutil
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from sparse_dispatch.lowering.errors import warn_once
from sparse_dispatch.lowering.kernels import build
from sparse_dispatch.lowering.kernels.disk_cache import load_cached

_SHARED_ARGUMENTS = (c_void_p, POINTER(c_size_t), c_int, c_void_p, c_int, c_int)


def nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    for name in [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if found := shutil.which(name):
            return found
    raise build.BuildError(f"CUDA_HOME is {home}, which has no bin/nvcc" if home else "nvcc was not found")


def command_for(*architectures: int) -> list[str]:
    targets = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in architectures]
    return [nvcc(), "-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden", *targets]


def compile_library(command: list[str], library: Path) -> str:
    return build.compile_with(command, "kernel.cu", '#include "group.cu"\n', (), library)


def declared(library: ctypes.CDLL) -> ctypes.CDLL:
    library.sort_keys.argtypes = (*_SHARED_ARGUMENTS, *[c_void_p] * 4, c_int)
    library.find_runs.argtypes = (*_SHARED_ARGUMENTS, *[c_void_p] * 3)
    library.describe_error.restype = c_char_p
    return library


def raise_if_failed(library: ctypes.CDLL, error: int) -> None:
    if error:
        raise RuntimeError(f"group: CUDA error {error}, {library.describe_error(error).decode()}")


@functools.cache
def library_for(device: torch.device) -> ctypes.CDLL | None:
    """None, with a warning, if it cannot be built or does not suit the driver."""
    major, minor = torch.cuda.get_device_capability(device)
    try:
        command = command_for(10 * major + minor)
        recipe = command, os.stat(command[0]).st_mtime
        library = declared(load_cached("group", recipe, functools.partial(compile_library, command)))
        with torch.cuda.device(device):
            error = library.find_runs(None, c_size_t(), device.index, None, 4, 1, None, None, None)
        raise_if_failed(library, error)
    except (build.BuildError, OSError, RuntimeError) as cause:
        warn_once("nvcc", f"cannot use the CUDA kernels: {cause}. ATen's slower sort runs instead.")
        return None
    return library


def serves(keys: Tensor) -> bool:
    return keys.is_cuda and 0 < keys.numel() < 2**31 and library_for(keys.device) is not None


def _launch(name: str, keys: Tensor, *arguments: Tensor | int) -> None:
    library, size = library_for(keys.device), c_size_t()
    assert library is not None
    stream = torch.cuda.current_stream(keys.device).cuda_stream
    rest = [x.data_ptr() if isinstance(x, Tensor) else x for x in (keys, *arguments)]
    rest = [keys.device.index, stream, keys.element_size(), keys.numel(), *rest]
    with torch.cuda.device(keys.device):
        raise_if_failed(library, getattr(library, name)(None, size, *rest))
        scratch = keys.new_empty(max(size.value, 1), dtype=torch.uint8)
        raise_if_failed(library, getattr(library, name)(scratch.data_ptr(), size, *rest))


def sort_keys(keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    narrow = keys.to(torch.int32 if bits < 32 else torch.int64).contiguous()
    positions = torch.arange(keys.numel(), dtype=torch.int32, device=keys.device)
    ordered, order = torch.empty_like(narrow), torch.empty_like(positions)
    _launch("sort_keys", narrow, ordered, positions, order, bits)
    return ordered.to(keys.dtype), order


def find_runs(sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    count = sorted_keys.numel()
    offsets = sorted_keys.new_full((count + 1,), count, dtype=torch.int32)
    runs = offsets.new_empty(())
    _launch("find_runs", sorted_keys.contiguous(), offsets, runs)
    return offsets, runs
