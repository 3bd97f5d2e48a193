"""The reductions of `torch.masked`. They give what they give on dense tensors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing, with_sparse_dims
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.extremes import extreme
from sparse_dispatch._rules.reductions import product
from sparse_dispatch._rules.shared.broadcast import lifted, target_shape
from sparse_dispatch._rules.shared.slices import Dims, Slices, reduced_dims
from sparse_dispatch.lowering.dtypes import is_inexact
from sparse_dispatch.lowering.torch_internals import surely

REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")


def _selected_slices(a: SparseTensor, mask: Tensor, dims: list[int], counts: Tensor) -> Slices:
    a = coalesced(with_sparse_dims(a, a.dim()))
    selected = Listing.of(a).where(sample(lifted(mask, a.dim()), a._pattern)).sparse(Format())
    kept = [dim for dim in range(a.dim()) if dim not in dims]
    matrix: Any = selected.permute(*kept, *dims).reshape(
        counts.numel(), math.prod(a.size(dim) for dim in dims)
    )
    slices = Slices(matrix, [1])
    slices.size = counts.flatten()  # type: ignore[assignment]
    return slices


def _reduce(
    name: str,
    input: SparseTensor,
    dim: Dims = None,
    *,
    keepdim: Any = False,
    dtype: Any = None,
    mask: Tensor | None = None,
) -> Tensor:
    if not input._sparse_dims or surely(input.numel() == 0):
        options = {"keepdim": keepdim, "dtype": dtype, "mask": None if mask is None else mask.to_dense()}
        dense: Tensor = getattr(torch.masked, name)(input.to_dense(), dim, **options)
        return dense
    dims, keepdim = reduced_dims(name, input, dim), bool(keepdim)
    mask = torch.ones((), dtype=torch.bool, device=input.device) if mask is None else mask.bool()
    target_shape(name, mask.shape, input.shape)
    if name == "sum":
        return input.where(mask, False).sum(dims, keepdim, dtype=dtype)
    counts = mask.expand(input.shape).sum(dims, keepdim).to_dense()
    if name == "mean":
        means = input.where(mask, False).mean(dims, keepdim, dtype=dtype).to_dense()
        return (means * (math.prod(input.size(dim) for dim in dims) / counts.double())).to(means.dtype)
    slices = _selected_slices(input, mask, dims, counts)
    if name == "prod":
        return product(slices, dtype).view(counts.shape)
    limits = (
        (-math.inf, math.inf)
        if is_inexact(input.dtype)
        else (torch.iinfo(input.dtype).min, torch.iinfo(input.dtype).max)
    )
    best = extreme(slices, slices.values, name).view(counts.shape)
    return best.masked_fill(counts == 0, limits[name == "amin"]).to(dtype or input.dtype)


for _name in REDUCTIONS:
    implements(f"masked.{_name}")(functools.partial(_reduce, _name))
