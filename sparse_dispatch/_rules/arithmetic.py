"""Sums, products and quotients of two operands, entry by entry."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import from_entries, summable
from sparse_dispatch._core.layout import CSC, CSR
from sparse_dispatch._core.operands import same_shape
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.table_gradient import tensor_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules import accumulation
from sparse_dispatch._rules.pointwise import zero_if_either_is
from sparse_dispatch._rules.shared.elementwise import aligned, as_dense, on_union, result_shape
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives import merge


@implements("mul", "multiply", "__rmul__")
def mul(input: Any, other: Any) -> Tensor:
    """An absent entry gives zero, even where the other operand is NaN or infinite."""
    return zero_if_either_is("mul", torch.mul, input, other, linear=True)


@implements("div", "divide", "true_divide", "__truediv__")
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    """Dividing by a sparse tensor gives a dense one, with NaN where both are zero."""
    function = functools.partial(torch.div, rounding_mode=rounding_mode)
    if isinstance(other, SparseTensor):
        result_shape("div", (input, other))
        return function(as_dense(input), as_dense(other))
    return on_union("div", function, (input, other), [input], linear=rounding_mode is None)


def _merged(a: SparseTensor, b: SparseTensor, alpha: Any) -> SparseTensor | None:
    left, right, layout = a._pattern, b._pattern, a._pattern.layout
    if layout != right.layout or layout not in (CSR, CSC) or not isinstance(alpha, int | float):
        return None
    if not (merge.can_merge(a._stored, b._stored) and left.is_coalesced and right.is_coalesced):
        return None
    indices = [left.offsets, left.plain_ids, right.offsets, right.plain_ids]
    (offsets, ids), values = merge.add_compressed(indices, values_of(a), values_of(b), alpha, left.plain_size)
    return from_values(Pattern.compressed(layout, left.shape, offsets, ids), values)


def _sparse_sum(a: SparseTensor, b: SparseTensor, alpha: Any) -> SparseTensor:
    left, right = values_of(a), values_of(b)
    if a._pattern.same_as(b._pattern):
        return from_values(a._pattern, torch.add(left, right, alpha=alpha))
    if (total := _merged(a, b, alpha)) is not None:
        return total
    dtype = torch.add(left[:0], right[:0], alpha=alpha).dtype  # refuses an alpha that dense tensors refuse
    if alpha != 1:
        right = right.to(accumulation_dtype(dtype))
        right = torch.add(right.new_zeros(()), right, alpha=alpha)
    ids = [torch.cat(pair) for pair in zip(a._pattern.coordinates(), b._pattern.coordinates(), strict=True)]
    total = from_entries(a._pattern.format, a._pattern.shape, ids, torch.cat([left, right]))
    return from_values(total._pattern, values_of(total).to(dtype))


@implements("add", "__radd__")
def add(input: Any, other: Any, *, alpha: Any = 1, name: str = "add") -> Any:
    shape = result_shape(name, (input, other))
    if isinstance(input, SparseTensor) and isinstance(other, SparseTensor):
        if total := accumulation.pending_sum(input, other, alpha):
            return tensor_of(total)
        if (input._sparse_dims and other._sparse_dims) or same_shape(input.shape, other.shape):
            a, b = aligned([summable(input), summable(other)], shape)
            return _sparse_sum(a, b, alpha)
    if isinstance(other, int | float) and other == 0:  # as the builtin sum() starts
        a = summable(input)
        return from_values(a._pattern, values_of(a) + other)
    if accumulation.fits(input, other, alpha):
        return accumulation.add_to_dense(input.to(torch.result_type(input, other)), other, alpha, False)
    if accumulation.fits(other, input, alpha):
        dense = other.to(torch.result_type(input, other))
        if alpha in (1, -1):  # scaling by anything else would round once more
            return accumulation.add_to_dense(dense if alpha == 1 else -dense, input, 1, False)
    return torch.add(as_dense(input), as_dense(other), alpha=alpha)


@implements("sub", "subtract")
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if any(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in (input, other)):
        raise OperandError("sub: bool operands cannot be subtracted; use logical_xor()")
    return add(input, other, alpha=-alpha, name="sub")


@implements("rsub", "__rsub__")
def rsub(input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if isinstance(other, Tensor):
        return sub(other, input, alpha=alpha)
    if other == 0:
        return add(input * -alpha, other)
    return torch.rsub(as_dense(input), other, alpha=alpha)
