"""Sums, counts and moments. Absent entries count as zeros; `Slices` says which results are sparse."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from sparse_dispatch._core.entries import coalesced, to_dense
from sparse_dispatch._core.registry import Rule, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.slices import Dims, Slices, reduced_dims
from sparse_dispatch.lowering.dtypes import accumulation_dtype, is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import surely


def reduction(stock: Callable[..., Any], *names: str) -> Callable[[Rule], Rule]:
    """Registers a rule that may assume a sparse dimension and some elements. `stock` takes the rest."""

    def register(rule: Rule) -> Rule:
        @implements(*names)
        @functools.wraps(rule)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            a, *rest = args or [kwargs.pop(next(key for key in ("input", "x", "A") if key in kwargs))]
            if isinstance(a, SparseTensor) and (not a._sparse_dims or surely(a.numel() == 0)):
                return stock(to_dense(a), *rest, **kwargs)
            return rule(a, *rest, **kwargs)

        return guarded

    return register


def _sum(
    a: SparseTensor, dim: Dims, keepdim: bool, dtype: Any, mean: bool = False, stay_sparse: bool = False
) -> Tensor:
    name, dtype = (
        "mean" if mean else "sum",
        dtype or (a.dtype if is_inexact(a.dtype) or mean else torch.int64),
    )
    if mean and not is_inexact(dtype):
        raise OperandError(f"mean: needs a floating-point or complex dtype, not {dtype}")
    # A cast to integers does not commute with adding duplicates.
    slices = Slices(a, reduced_dims(name, a, dim), keepdim, linear=is_inexact(dtype), stay_sparse=stay_sparse)
    total = slices.total(slices.values.to(dtype).to(accumulation_dtype(dtype)))
    if mean:
        total = total / slices.size
    elif not surely(slices.copies == 1):
        total = total * slices.copies
    return slices.tensor(total.to(dtype))


@reduction(torch.sum, "sum")
def sum_(input: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _sum(input, dim, keepdim, dtype)


@reduction(torch.mean, "mean")
def mean(input: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return _sum(input, dim, keepdim, dtype, mean=True)


@implements("_sparse_sum")
def sparse_sum(input: SparseTensor, dim: Dims = None, *, dtype: Any = None) -> Tensor:
    """torch.sparse.sum, whose result stays sparse while a sparse dimension is left."""
    return _sum(input, dim, False, dtype, stay_sparse=True)


@reduction(torch.nansum, "nansum")
def nansum(input: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    a = coalesced(input)
    return _sum(cast(SparseTensor, a.masked_fill(a.isnan(), 0)), dim, keepdim, dtype)


def _nonzeros(name: str, a: SparseTensor, dim: Dims, keepdim: bool) -> tuple[Slices, Tensor]:
    slices = Slices(a, reduced_dims(name, a, dim), keepdim)
    return slices, slices.total((slices.values != 0).long())


@reduction(torch.count_nonzero, "count_nonzero")
def count_nonzero(input: SparseTensor, dim: Dims = None) -> Tensor:
    slices, counts = _nonzeros("count_nonzero", input, dim, False)
    return slices.tensor(counts * slices.copies)


def _register_quantifier(name: str, holds: Callable[[Tensor, int], Tensor]) -> None:
    @reduction(getattr(torch, name), name)
    def rule(input: SparseTensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        dtype = torch.uint8 if input.dtype == torch.uint8 else torch.bool
        if isinstance(dim, Sequence) and not dim:  # unlike in a sum, that means none
            return (input != 0).to(dtype)
        slices, counts = _nonzeros(name, input, dim, keepdim)
        return slices.tensor(holds(counts, slices.size).to(dtype))


_register_quantifier("any", lambda counts, size: counts > 0)
_register_quantifier("all", lambda counts, size: counts == size)


def _complex_products(slices: Slices, values: Tensor) -> Tensor:
    """`scatter_reduce` has no complex derivative, and the polar form has none at zero."""
    is_zero = values == 0
    others, zeros = values.masked_fill(is_zero, 1), slices.total(is_zero.long())
    products = torch.polar(slices.scattered(others.abs(), "prod", 1), slices.total(others.angle()))
    return products * torch.where(zeros == 1, slices.total(values * is_zero), zeros == 0)


def product(slices: Slices, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or (slices.values.dtype if is_inexact(slices.values.dtype) else torch.int64)
    is_full, values = slices.absent() == 0, slices.values.to(dtype).to(accumulation_dtype(dtype))
    values = torch.where(slices.each(is_full), values, values.new_ones(()))
    products = (
        _complex_products(slices, values) if values.is_complex() else slices.scattered(values, "prod", 1)
    )
    products = products if surely(slices.copies == 1) else products**slices.copies
    return products.masked_fill(~is_full, 0).to(dtype)


@reduction(torch.prod, "prod")
def prod(input: SparseTensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    slices = Slices(input, reduced_dims("prod", input, dim), keepdim)
    return slices.tensor(product(slices, dtype))


def squared_magnitude(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def root(x: Tensor, degree: float) -> Tensor:
    """With a gradient of zero at zero, as norms have."""
    return x.masked_fill(x == 0, 1).pow(1 / degree).masked_fill(x == 0, 0)


def _register_spread(name: str, finish: Callable[[Tensor], Tensor]) -> None:
    @reduction(getattr(torch, name), name)
    def rule(
        input: SparseTensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Tensor:
        if not is_inexact(input.dtype):
            raise OperandError(f"{name}: needs a floating-point or complex dtype, not {input.dtype}")
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        slices = Slices(input, reduced_dims(name, input, dim), keepdim)
        correction = int(unbiased) if correction is None else correction
        if surely(slices.size * slices.copies <= correction):  # even an empty slice gives NaN
            dense: Tensor = getattr(torch, name)(to_dense(input), dim, correction=correction, keepdim=keepdim)
            return dense
        values = slices.values.to(accumulation_dtype(input.dtype))
        centre = slices.total(values) / slices.size
        squares = slices.total(squared_magnitude(values - slices.each(centre)))
        squares = (squares + slices.absent() * squared_magnitude(centre)) * slices.copies
        return slices.tensor(
            finish(squares / (slices.size * slices.copies - correction)).to(input.dtype.to_real())
        )


_register_spread("var", lambda variance: variance)
_register_spread("std", lambda variance: root(variance, 2))
