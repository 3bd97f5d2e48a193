"""TorchScript's pickler reads a tensor's storage in C++, so it gets native tensors in place of ours."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sparse_dispatch._core.native import unwrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import TORCHSCRIPT
from sparse_dispatch._patches.patching import Edit, Function, located, patch, swapping_code
from sparse_dispatch.lowering.torch_internals import leaves, map_instances, scripted_slots


def _native(a: SparseTensor) -> torch.Tensor:
    with torch.no_grad():
        return unwrap_tensor(a).requires_grad_(a.requires_grad)


def _save(stock: Function, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as restore:
        for value, replace in scripted_slots(module):
            if any(isinstance(x, SparseTensor) for x in leaves(value)):
                replace(map_instances(SparseTensor, _native, value))
                restore.callback(replace, value)
        return stock(module, *args, **kwargs)


def _edits() -> Iterator[Edit]:
    for owner, name in map(located, TORCHSCRIPT.targets):  # other classes have these very functions
        yield from swapping_code(getattr(owner, name), _save)


def install() -> None:
    patch(TORCHSCRIPT, _edits)
