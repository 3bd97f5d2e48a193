"""Which kernels serve which device."""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType

import torch

from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.kernels import reference

_KERNELS = {"cpu": "cpu", "cuda": "triton"}


@functools.cache
def _tuned_kernels(device_type: str) -> ModuleType:
    name = _KERNELS.get(device_type)
    if name is None or (name == "triton" and importlib.util.find_spec("triton") is None):
        cause = "Triton is not installed" if name else f"there are no kernels for {device_type} devices"
        warnings.warn(f"sparse_dispatch: {cause}, so the slower reference path runs", stacklevel=2)
        return reference
    return importlib.import_module(f"{__package__}.{name}")


def kernels_on(device: torch.device) -> ModuleType:
    """For the kernels that take any dtype."""
    return _tuned_kernels(device.type)


def kernels_for(device: torch.device, dtypes: tuple[torch.dtype, torch.dtype]) -> ModuleType:
    return _tuned_kernels(device.type) if dtypes[0] in FLOATS and dtypes[1] in FLOATS else reference
