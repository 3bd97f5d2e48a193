"""Padding and repeating along dimensions, and differences of neighbours."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.entries import to_dense
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import listed, wrap_dim
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.elementwise import as_dense
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import surely


def _margins(a: Tensor, pad: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each padded dimension, with what comes before and after it."""
    return [(a.dim() - 1 - n, pad[2 * n], pad[2 * n + 1]) for n in range(len(pad) // 2)]


@implements("constant_pad_nd")
def constant_pad(input: SparseTensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    if value or not input._sparse_dims:
        return F.pad(to_dense(input), pad, value=value)
    shape = F.pad(torch.empty(input.shape, device="meta"), pad).shape  # checks the arguments
    listing, margins = Listing.of(input), _margins(input, pad)
    dense = pad[: 2 * input.dense_dim()]
    listing = listing._replace(values=F.pad(listing.values, dense) if dense else listing.values.clone())
    for dim, before, after in margins[input.dense_dim() :]:
        listing = listing.splice(dim, dim + 1, [shape[dim]], [ids := listing.ids[dim] + before])
        if not (surely(before >= 0) and surely(after >= 0)):
            listing = listing.where((ids >= 0) & (ids < shape[dim]))
    return listing.sparse(input._pattern.format)


@implements("pad")
def pad(input: SparseTensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    if mode == "constant":
        return constant_pad(input, pad, value or 0)
    F.pad(torch.empty(input.shape, device="meta"), pad, mode, value)  # checks the arguments
    result: Tensor = input
    for dim, *ends in _margins(input, pad):
        ids = torch.arange(input.size(dim), dtype=torch.float64, device=input.device)
        result = result.index_select(dim, F.pad(ids[None], ends, mode)[0].long())
    return result.clone()


@implements("tile")
def tile(input: SparseTensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    dims = listed(counts) if dims is None else dims
    return input.repeat([1] * (input.dim() - len(dims)) + list(dims))


@implements("repeat_interleave")
def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, **size: Any) -> Tensor:
    if repeats is None or not isinstance(input, SparseTensor) or not input.dim():
        return torch.repeat_interleave(
            *map(as_dense, (input, repeats, dim)[: 1 if repeats is None else 3]), **size
        )
    if dim is None:  # to list every position would take as long as a dense copy
        return (
            NotImplemented
            if isinstance(repeats, Tensor)
            else input.reshape(-1, 1).repeat(1, repeats).flatten()
        )
    ids = torch.arange(input.size(wrap_dim("repeat_interleave", dim, input.dim())), device=input.device)
    return input.index_select(dim, ids.repeat_interleave(as_dense(repeats), **size)).clone()


@implements("diff")
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if n < 0:
        raise OperandError(f"diff: the order must not be negative, and is {n}")
    x = torch.cat([x for x in ((prepend, input, append) if n else [input]) if x is not None], dim)
    for _ in range(min(n, x.size(dim))):
        later, earlier = (x.narrow(dim, start, x.size(dim) - 1) for start in (1, 0))
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x
