"""Functions of several operands, entry by entry, with broadcasting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, pattern_of, summable, take_rows, to_dense, zero_ids
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing, with_sparse_dims
from sparse_dispatch._core.operands import broadcast_shape, same_device, same_shape
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.broadcast import broadcast, lifted
from sparse_dispatch.lowering.primitives.group import match
from sparse_dispatch.lowering.torch_internals import surely


def is_scalar(x: Any) -> bool:
    return not isinstance(x, Tensor) or x.dim() == 0


def as_dense(x: Any) -> Any:
    """For an operation whose result is dense by nature."""
    return to_dense(x) if isinstance(x, SparseTensor) else x


def result_shape(name: str, operands: Sequence[Any]) -> tuple[int, ...]:
    tensors = [x for x in operands if not is_scalar(x)]
    for x in tensors[1:]:
        same_device(name, tensors[0], x)
    return functools.reduce(functools.partial(broadcast_shape, name), (x.shape for x in tensors), ())


def _with_same_dims(tensors: Sequence[SparseTensor], rank: int) -> list[SparseTensor]:
    sparse_dims = rank - min(a.dense_dim() for a in tensors)
    return [with_sparse_dims(lifted(a, rank), sparse_dims) for a in tensors]  # type: ignore[arg-type]


def aligned(tensors: Sequence[SparseTensor], shape: Sequence[int]) -> list[SparseTensor]:
    """Of that shape, and with equally many sparse dimensions."""
    return [broadcast(a, shape) for a in _with_same_dims(tensors, len(shape))]


def _union(tensors: Sequence[SparseTensor]) -> Pattern:
    first = tensors[0]._pattern
    if all(a._pattern.same_as(first) for a in tensors):
        return first
    ids = [torch.cat(parts) for parts in zip(*(a._pattern.coordinates() for a in tensors), strict=True)]
    return pattern_of(first.format, first.shape, ids, ids[0])[0]


def on_union(
    name: str,
    function: Callable[..., Tensor],
    operands: Sequence[Any],
    support: Sequence[SparseTensor],
    linear: bool = False,
) -> Tensor:
    """function(*operands), which is zero wherever no tensor of `support` has an entry.

    `linear` promises that it is linear in the only one of these, whose duplicates can then stay.
    """
    shape = result_shape(name, operands)
    if any(not a._sparse_dims for a in support):  # such a tensor is dense in all but name
        return function(*map(as_dense, operands))
    parts = aligned([summable(a) if linear else coalesced(a) for a in support], shape)
    parts = parts if linear else list(map(coalesced, parts))
    pattern = _union(parts)

    def at_entries(x: Any) -> Any:
        if is_scalar(x):
            return as_dense(x)
        part = next((part for a, part in zip(support, parts, strict=True) if a is x), None)
        if part is not None and part._pattern.same_as(pattern):
            return values_of(part)
        return sample(lifted(x, len(shape)), pattern)

    return from_values(pattern, function(*map(at_entries, operands)))


def on_intersection(
    name: str, function: Callable[[Tensor, Tensor], Tensor], a: SparseTensor, b: SparseTensor
) -> Tensor:
    """function(a, b), which is zero wherever either has no entry. Neither is broadcast beforehand."""
    shape = result_shape(name, (a, b))
    if not (a._sparse_dims and b._sparse_dims):
        sparse = [x for x in (a, b) if x._sparse_dims] or [a]
        return on_union(name, function, (a, b), sparse)
    if a._pattern.same_as(b._pattern) and a.dim() == b.dim():
        return on_union(name, function, (a, b), (a, b))
    a, b = _with_same_dims([coalesced(a), coalesced(b)], len(shape))
    left, right = Listing.of(a), Listing.of(b)
    from_right = [surely(m == 1) and not surely(n == 1) for m, n in zip(left.shape, right.shape, strict=True)]
    shared = [d for d, n in enumerate(right.shape) if not (surely(n == 1) or from_right[d])]
    keys = [[side.ids[d] for d in shared] or [zero_ids(side.values)] for side in (left, right)]
    i, j = match(*keys, [shape[d] for d in shared] or [1])
    ids = tuple(right.ids[d][j] if other else left.ids[d][i] for d, other in enumerate(from_right))
    values, sparse_shape = function(take_rows(left.values, i), take_rows(right.values, j)), shape[: len(ids)]
    format = a._pattern.format if same_shape(left.shape[-2:], sparse_shape[-2:]) else Format()
    return Listing(sparse_shape, ids, values, left.ordered and not any(from_right)).tensor(format)
