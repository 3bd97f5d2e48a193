"""Pickling.

Saved files name `_load` by its path and give it a format version, so both must stay for good.
Format 1 is the native sparse tensor, then whether it requires grad and whether it is a Parameter.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._native import unwrap_tensor, wrap_tensor
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor

FORMAT_VERSION = 1


def _load(version: int, *fields: Any) -> Tensor:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this sparse tensor was saved in format {version}; upgrade sparse_dispatch to load it"
        )
    native, requires_grad, is_parameter = fields
    a = wrap_tensor(native)
    return torch.nn.Parameter(a, requires_grad) if is_parameter else a.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_load])


@implements("__reduce_ex__")
def reduce(a: SparseTensor, protocol: int) -> Any:
    native = unwrap_tensor(SparseTensor._holding(a._contents))
    if a._is_saved_natively:
        return native.__reduce_ex__(protocol)
    return _load, (FORMAT_VERSION, native, a.requires_grad, isinstance(a, torch.nn.Parameter))
