"""Scaling, and sums and products of two operands entry by entry."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._autograd import from_values, values_of
from sparse_dispatch._checks import broadcast_shape, same_device, same_shape
from sparse_dispatch._entries import coalesced, from_entries, sample, to_dense
from sparse_dispatch._registry import implements
from sparse_dispatch._rules import accumulation
from sparse_dispatch._table_gradient import tensor_of
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import accumulation_dtype


def _is_scalar(x: Any) -> bool:
    return not isinstance(x, Tensor) or x.dim() == 0


def _result_shape(name: str, a: Tensor, b: Tensor) -> tuple[int, ...]:
    same_device(name, a, b)
    return broadcast_shape(name, a.shape, b.shape)


def _alike(a: SparseTensor, b: SparseTensor) -> bool:
    return same_shape(a.shape, b.shape) and a.sparse_dim() == b.sparse_dim()


def _scaled(name: str, a: SparseTensor, other: Any, scale: Callable[[Tensor, Any], Tensor]) -> Any:
    """scale(a, other) at the entries of `a`; elsewhere zero, even where `other` is NaN or infinite."""
    if not _is_scalar(other):
        if not same_shape(_result_shape(name, a, other), a.shape):
            return NotImplemented
        other = sample(other[(None,) * (a.dim() - other.dim())], a._pattern)
    return from_values(a._pattern, scale(values_of(a), other))


def _intersection(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    a, b = coalesced(a), coalesced(b)
    if a._pattern.same_as(b._pattern):
        return from_values(a._pattern, values_of(a) * values_of(b))
    in_b = sample(from_values(b._pattern, b._stored.new_ones(b._nnz(), dtype=torch.bool)), a._pattern)
    in_b = in_b[(..., *[None] * a.dense_dim())]
    # Masking first keeps an infinity in `a` from meeting an absent entry of `b`.
    return from_values(a._pattern, values_of(a).masked_fill(~in_b, 0) * sample(b, a._pattern))


@implements("mul", "multiply", "__rmul__")
def mul(input: Any, other: Any) -> Any:
    if not isinstance(input, SparseTensor):
        input, other = other, input
    if not isinstance(other, SparseTensor):
        return _scaled("mul", input, other, torch.mul)
    _result_shape("mul", input, other)
    return _intersection(input, other) if _alike(input, other) else NotImplemented


@implements("div", "divide", "true_divide", "__truediv__")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if isinstance(other, SparseTensor):
        return NotImplemented
    a = input if rounding_mode is None else coalesced(input)
    return _scaled("div", a, other, lambda values, by: values.div(by, rounding_mode=rounding_mode))


def _sparse_sum(a: SparseTensor, b: SparseTensor, alpha: Any) -> SparseTensor:
    left, right = values_of(a), values_of(b)
    if a._pattern.same_as(b._pattern):
        return from_values(a._pattern, torch.add(left, right, alpha=alpha))
    dtype = torch.add(left[:0], right[:0], alpha=alpha).dtype  # refuses an alpha that dense tensors refuse
    if alpha != 1:
        right = right.to(accumulation_dtype(dtype)) * alpha
    ids = [torch.cat(pair) for pair in zip(a._pattern.coordinates(), b._pattern.coordinates(), strict=True)]
    total = from_entries(a._pattern.layout, a._pattern.shape, ids, torch.cat([left, right]))
    return from_values(total._pattern, values_of(total).to(dtype))


@implements("add", "__radd__")
def add(input: Any, other: Any, *, alpha: Any = 1, name: str = "add") -> Any:
    if not (_is_scalar(input) or _is_scalar(other)):
        _result_shape(name, input, other)
    if isinstance(input, SparseTensor) and isinstance(other, SparseTensor):
        if total := accumulation.pending_sum(input, other, alpha):
            return tensor_of(total)
        return _sparse_sum(input, other, alpha) if _alike(input, other) else NotImplemented
    if isinstance(other, int | float) and other == 0:  # as the builtin sum() starts
        return from_values(input._pattern, values_of(input) + other)
    if accumulation.fits(input, other, alpha):
        return accumulation.add_to_dense(input.to(torch.result_type(input, other)), other, alpha, False)
    if accumulation.fits(other, input, alpha):
        dense = other.to(torch.result_type(input, other))
        if alpha in (1, -1):  # scaling by anything else would round once more
            return accumulation.add_to_dense(dense if alpha == 1 else -dense, input, 1, False)
    left, right = (to_dense(x) if isinstance(x, SparseTensor) else x for x in (input, other))
    return torch.add(left, right, alpha=alpha)


@implements("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return add(input, other, alpha=-alpha, name="sub")


@implements("rsub", "__rsub__")
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return add(mul(input, -alpha) if isinstance(input, SparseTensor) else input * -alpha, other, name="sub")
