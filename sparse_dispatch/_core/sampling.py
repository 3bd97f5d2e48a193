"""Reading a tensor, dense or sparse, at the entries of a pattern. It is differentiable."""

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import tracks_gradient, values_of
from sparse_dispatch._core.entries import (
    coalesced,
    in_format,
    known_duplicates,
    sum_rows,
    take_rows,
    to_dense,
)
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.pattern import Pattern, ravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.primitives.group import locate
from sparse_dispatch.lowering.torch_internals import surely


def _sample_dense(x: Tensor, pattern: Pattern) -> Tensor:
    sparse_dims = len(pattern.shape)
    if any(surely(size == 0) for size in x.shape[:sparse_dims]):  # Inductor refuses to index it
        x = x.sum(list(range(sparse_dims)), keepdim=True, dtype=x.dtype)
    varying = [dim for dim in range(sparse_dims) if not surely(x.size(dim) == 1)]
    x = x.squeeze([dim for dim in range(sparse_dims) if dim not in varying])
    if not varying:
        return x.expand(pattern.nnz, *x.shape)
    if len(varying) == 1:
        if tracks_gradient(x):
            return sum_rows(pattern.entries_along(varying[0]).transposed(), x, pattern.nnz)
        return x[pattern.ids(varying[0])]
    coordinates = pattern.coordinates()
    ids = [coordinates[dim] for dim in varying]
    if not tracks_gradient(x):
        return x[tuple(ids)]
    return take_rows(x.flatten(0, len(ids) - 1), ravel(ids, x.shape[: len(ids)]))


def sample(x: Tensor, pattern: Pattern) -> Tensor:
    """The value of `x` at each entry of the pattern. `x` may have size 1 in a sparse dimension."""
    if not isinstance(x, SparseTensor):
        return _sample_dense(x, pattern)
    if x._pattern.same_as(pattern) and pattern.is_coalesced:
        return values_of(x)
    if not pattern.shape:
        return _sample_dense(to_dense(x), pattern)
    if x._pattern.layout == pattern.layout and not (pattern.block or pattern.is_coalesced):
        for distinct, places, _ in known_duplicates(pattern):
            if places is not None and x._pattern.same_as(distinct):
                return take_rows(values_of(x), places)
    stored = coalesced(in_format(with_sparse_dims(x, len(pattern.shape)), Format()))
    values, sizes = values_of(stored), stored._pattern.shape
    wanted = [ids * 0 if surely(n == 1) else ids for ids, n in zip(pattern.coordinates(), sizes, strict=True)]
    found = locate(wanted, stored._pattern.indices, sizes)
    return take_rows(torch.cat([values, values.new_zeros((1, *values.shape[1:]))]), found)
