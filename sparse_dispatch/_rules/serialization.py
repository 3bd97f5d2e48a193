"""Pickling.

Saved files name `_load` by its path and give it a format version, so both must stay for good.
Format 1 is the dict that `reduce` makes: plain tensors and numbers, which mean what they do in `Pattern`.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._autograd import from_values
from sparse_dispatch._layout import NAMES
from sparse_dispatch._native import unwrap_tensor
from sparse_dispatch._pattern import Block, Pattern
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError

FORMAT_VERSION = 1


def _load(version: int, saved: Any) -> Tensor:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this sparse tensor was saved in format {version}; upgrade sparse_dispatch to load it"
        )
    from sparse_dispatch._wrap import wrap  # which imports the rules

    block, values = saved["block"] and Block(*saved["block"]), saved["values"]
    pattern = Pattern.from_parts(
        saved["layout"], saved["shape"], saved["indices"], saved["coalesced"], block
    ).checked()
    if values.shape[:1] != (pattern.nnz,) or values.device != pattern.device:
        raise PatternError(f"load: values of shape {tuple(values.shape)} do not fit {pattern.nnz} entries")
    a = wrap(from_values(pattern, values))
    if saved["is_parameter"]:
        return torch.nn.Parameter(a, saved["requires_grad"])
    return a.requires_grad_(saved["requires_grad"])


torch.serialization.add_safe_globals([_load])


@implements("__reduce_ex__")
def reduce(a: SparseTensor, protocol: int) -> Any:
    if a._is_saved_natively:
        return unwrap_tensor(SparseTensor._holding(a._contents)).__reduce_ex__(protocol)
    pattern = a._pattern
    saved = {
        "layout": NAMES[pattern.layout],
        "shape": list(pattern.shape),
        "indices": list(pattern.index_parts),
        "coalesced": pattern.is_coalesced,
        "block": pattern.block and list(pattern.block),
        "values": a._stored,
        "requires_grad": a.requires_grad,
        "is_parameter": isinstance(a, torch.nn.Parameter),
    }
    return _load, (FORMAT_VERSION, saved)
