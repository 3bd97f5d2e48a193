"""Points Triton at a driver that runs PTX on the CPU. Import this with TRITON_INTERPRET unset."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch
import triton
from filelock import FileLock
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from ptx.assembler import assemble

HERE = Path(__file__).parent
HOPPER, AMPERE = GPUTarget("cuda", 90, 32), GPUTarget("cuda", 80, 32)

_launch_watchers = []


def _digest(*files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:16]


@functools.cache
def _library():
    source = HERE / "libcuda.cpp"
    folder = Path(triton.knobs.cache.dir, f"libcuda-{_digest(source, *HERE.glob('*.h'))}")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (path := folder / "libcuda.so.1").exists():
            flags = [
                "-std=c++17",
                "-O1",
                "-fwrapv",
                "-frounding-math",
                "-ffp-contract=off",
                "-shared",
                "-fPIC",
            ]
            subprocess.run(
                ["g++", *flags, f"-Wl,-soname,{path.name}", source, "-o", folder / "new"], check=True
            )
            (folder / "new").replace(path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.count_warp_instructions.restype = ctypes.c_uint64
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return library


def _bounds(arguments):
    """Where each tensor begins and ends. A view does not open the rest of its storage."""
    for x in arguments:
        if isinstance(x, tuple):
            yield from _bounds(x)
        elif isinstance(x, torch.Tensor) and x.numel():
            yield from _bounds(getattr(x, "pointed_to", ()))
            last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
            yield from (x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize)


class _Launcher(CudaLauncher):
    is_checked = True

    def __init__(self, source, metadata):
        super().__init__(source, metadata)
        self.name = metadata.name

    def __call__(self, *arguments):
        if self.is_checked:
            bounds = list(_bounds(arguments))
            _library().allow_access((ctypes.c_uint64 * len(bounds))(*bounds), len(bounds) // 2)
            for watcher in _launch_watchers:
                watcher.append(self.name)
        super().__call__(*arguments)


class _Driver:
    launcher_cls = _Launcher

    def __init__(self):
        self.utils = CudaUtils()

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return HOPPER


def _compile(stock, source, target=None, options=None, **rest):
    """For sm_90, unless that takes `wgmma`, which is not emulated."""
    kernel = stock(source, HOPPER, options, **rest)
    if "wgmma" in kernel.asm["ptx"]:
        return stock(source, AMPERE, {**(options or {}), "arch": "sm80"}, **rest)
    return kernel


@functools.cache
def install():
    """For the rest of the process, Triton's kernels take CPU tensors. A fault raises a RuntimeError."""
    _library()
    version = _digest(HERE / "assembler.py")
    CUDABackend.hash = lambda backend: f"listing-{version}-{backend.target.arch}"  # apart from real binaries
    CUDABackend.make_cubin = lambda backend, ptx, *_: assemble(ptx).encode()
    triton.compile = triton.compiler.compile = functools.partial(_compile, triton.compiler.compile)
    triton.runtime.driver.set_active(_Driver())


def seed_order(seed):
    """Of programs and warps, in this thread."""
    _library().seed_order(seed)


def warp_instructions():
    """How many have run so far. They are PTX's, which ptxas would go on to optimise."""
    return _library().count_warp_instructions()


@contextlib.contextmanager
def launched_kernels():
    """Yields a list that collects the name of each kernel that reaches the driver, whoever launches it."""
    _launch_watchers.append(names := [])
    try:
        yield names
    finally:
        _launch_watchers.pop()


@contextlib.contextmanager
def returning_at_once():
    """Launches cost the host what they would on a GPU, and compute nothing."""
    _library().run_kernels(False)
    _Launcher.is_checked = False
    try:
        yield
    finally:
        _library().run_kernels(True)
        _Launcher.is_checked = True
