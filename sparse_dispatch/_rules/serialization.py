"""Pickling.

Saved files name `_load` by its path and give it a format version, so both must stay for good.
Format 1 is the dict that `reduce` makes: plain tensors and numbers, which mean what they do in `Pattern`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.activation import first_use
from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.layout import NAMES
from sparse_dispatch._core.native import unwrap_tensor
from sparse_dispatch._core.pattern import Block, Pattern
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError

FORMAT_VERSION = 1


def _check_structure(
    layout: str, shape: Sequence[int], indices: Sequence[Tensor], block: Block | None
) -> None:
    """What a Pattern takes for granted, but a damaged file may not keep to."""
    if layout == "coo":
        count = indices[0].size(0) if len(indices) == 1 and indices[0].dim() == 2 else len(indices)
        fits = count == len(shape) and len(indices) > 0
    else:
        fits = layout in NAMES.values() and len(shape) >= 2 and [x.dim() for x in indices] == [1, 1]
    if not fits or min(shape, default=0) < 0:
        raise PatternError(f"load: the indices do not fit a {layout} tensor of shape {tuple(shape)}")
    tiles = block and all(side > 0 and n % side == 0 for n, side in zip(shape[-2:], block[:2], strict=False))
    if not (tiles if layout in ("bsr", "bsc") else block is None):
        raise PatternError(f"load: the blocks {block} do not fit a {layout} tensor of shape {tuple(shape)}")


def _load(version: int, saved: Any) -> Tensor:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this sparse tensor was saved in format {version}; upgrade sparse_dispatch to load it"
        )
    first_use()
    block, values = saved["block"] and Block(*saved["block"]), saved["values"]
    _check_structure(saved["layout"], saved["shape"], saved["indices"], block)
    pattern = Pattern.from_parts(
        saved["layout"], saved["shape"], saved["indices"], saved["coalesced"], block
    ).checked()
    if values.shape[:1] != (pattern.nnz,) or values.device != pattern.device:
        raise PatternError(f"load: values of shape {tuple(values.shape)} do not fit {pattern.nnz} entries")
    a = from_values(pattern.owned(), values)
    if saved["is_parameter"]:
        return torch.nn.Parameter(a, saved["requires_grad"])
    return a.requires_grad_(saved["requires_grad"])


torch.serialization.add_safe_globals([_load])


@implements("__reduce_ex__")
def reduce(a: SparseTensor, protocol: int) -> Any:
    if a._is_saved_natively and not (a.requires_grad or isinstance(a, torch.nn.Parameter)):
        return unwrap_tensor(SparseTensor._holding(a._contents)).__reduce_ex__(protocol)
    pattern = a._pattern
    saved = {
        "layout": NAMES[pattern.layout],
        "shape": list(pattern.shape),
        "indices": [t.detach() for t in pattern.index_parts],
        "coalesced": pattern.is_coalesced,
        "block": pattern.block and list(pattern.block),
        "values": a._stored,
        "requires_grad": a.requires_grad,
        "is_parameter": isinstance(a, torch.nn.Parameter),
    }
    return _load, (FORMAT_VERSION, saved)
