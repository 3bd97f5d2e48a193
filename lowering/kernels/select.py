"""Which kernels serve which device."""

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sparse_dispatch.lowering.dtypes import FLOATS

_PACKAGES = {"cpu": "cpu", "cuda": "triton"}
_KEPT_WITH = {
    "prepared_rows": "segment_reduce",
    "segment_reduce_in_place": "segment_reduce",
    "sampled_sparse_dot": "sparse_product",
    "product_topk": "sparse_product",
    "prepare_look_up": "look_up",
    "prepare_update": "update_rows",
    "update_spans": "update_rows",
    "grouped_outer": "grouped_product",
}


class Kernels:
    """One package of kernels. Each is the function of its name, in the module of its name."""

    def __init__(self, package: str) -> None:
        self.package = package

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        module = importlib.import_module(f"{__package__}.{self.package}.{_KEPT_WITH.get(name, name)}")
        kernel: Callable[..., Any] = getattr(module, name)
        setattr(self, name, kernel)
        return kernel


_kernels_in = functools.cache(Kernels)
REFERENCE = _kernels_in("reference")


@functools.cache
def _tuned_kernels(device_type: str) -> Kernels:
    name = _PACKAGES.get(device_type)
    if name is None or (name == "triton" and importlib.util.find_spec("triton") is None):
        cause = "Triton is not installed" if name else f"there are no kernels for {device_type} devices"
        warnings.warn(f"sparse_dispatch: {cause}, so the slower reference path runs", stacklevel=2)
        return REFERENCE
    return _kernels_in(name)


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Then the host does not wait to read indices; see Note [The device decides]."""
    return _PACKAGES.get(device.type) == "triton" and importlib.util.find_spec("triton") is not None


def runs_cpp(x: torch.Tensor) -> bool:
    return x.is_cpu and _PACKAGES["cpu"] == "cpu"


def runs_cpp_on(device: torch.device) -> bool:
    return device.type == "cpu" == _PACKAGES["cpu"]


@contextlib.contextmanager
def on_cpu_use(package: str) -> Iterator[None]:
    """For checks. With "triton", CPU tensors take the whole of the GPU's path, in every thread."""

    def choose(name: str) -> None:
        _PACKAGES["cpu"] = name
        _tuned_kernels.cache_clear()
        runs_triton.cache_clear()

    before = _PACKAGES["cpu"]
    choose(package)
    try:
        yield
    finally:
        choose(before)


def kernels_on(device: torch.device) -> Kernels:
    """For the kernels that take any dtype."""
    return _tuned_kernels(device.type)


def kernels_for(device: torch.device, dtypes: tuple[torch.dtype, torch.dtype]) -> Kernels:
    return _tuned_kernels(device.type) if dtypes[0] in FLOATS and dtypes[1] in FLOATS else REFERENCE
