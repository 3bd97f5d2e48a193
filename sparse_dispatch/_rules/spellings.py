"""Operators that are other operators under another name, or a short formula of them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import values_of
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import listed, shape_only
from sparse_dispatch._core.registry import implements
from sparse_dispatch._rules.products import plus_term
from sparse_dispatch.lowering.dtypes import accumulation_dtype, is_inexact
from sparse_dispatch.lowering.errors import OperandError

_VIEWS = "diagonal expand permute select split_with_sizes squeeze t transpose unbind unsqueeze view"


def _copy_of_view(name: str, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    found = getattr(input, name)(*args, **kwargs)
    return found.clone() if isinstance(found, Tensor) else tuple(x.clone() for x in found)


for _name in _VIEWS.split():
    implements(f"{_name}_copy")(functools.partial(_copy_of_view, _name))


def _at_least(name: str, *tensors: Any) -> Any:
    results = [x.reshape(getattr(torch, name)(shape_only(x)).shape) for x in listed(tensors)]
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else tuple(results)


def _split(name: str, dim: int, input: Tensor, *cuts: Any, **named: Any) -> Sequence[Tensor]:
    getattr(torch, name)(shape_only(input), *cuts, **named)  # checks the arguments
    return input.tensor_split(*cuts, *named.values(), min(dim, input.dim() - 1))  # type: ignore[call-overload, no-any-return]


for _dim, _letter in enumerate("vhd"):
    implements(f"atleast_{_dim + 1}d")(functools.partial(_at_least, f"atleast_{_dim + 1}d"))
    implements(f"{_letter}split")(functools.partial(_split, f"{_letter}split", _dim))


@implements("dstack")
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(_at_least("atleast_3d", tensors), 2)


@implements("column_stack")
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.dim() > 1 else x.reshape(x.numel(), 1) for x in tensors], 1)


@implements("diagflat")
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return input.flatten().diag(offset)


@implements("rot90")
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    shape_only(input).rot90(k, dims)  # checks the arguments
    flipped = input.flip(list([[], dims[1:], dims, dims[:1]][k % 4]))
    return flipped.transpose(*dims).clone() if k % 2 else flipped


@implements("sum_to_size")
def sum_to_size(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    size = listed(sizes) if size is None else size
    shape_only(input).sum_to_size(size)  # checks the arguments
    padded = [None] * (input.dim() - len(size)) + list(size)
    dims = [dim for dim, n in enumerate(padded) if n is None or n != input.size(dim)]
    return input.sum(dims).reshape(size) if dims else input.clone()


@implements("addr")
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    dtype = functools.reduce(torch.promote_types, (input.dtype, vec1.dtype, vec2.dtype))
    term, left, right = (
        x.to(accumulation_dtype(dtype) if is_inexact(dtype) else torch.int64) for x in (input, vec1, vec2)
    )
    return plus_term("addr", term, torch.outer(left, right), beta, alpha).to(dtype)


@implements("linalg_matrix_power", "matrix_power")
def matrix_power(input: Any, n: int) -> Any:
    if input.dim() < 2 or input.size(-1) != input.size(-2):
        raise OperandError(f"matrix_power: needs square matrices, not shape {tuple(input.shape)}")
    if n < 0:
        return torch.linalg.matrix_power(torch.linalg.inv(input), -n)
    if n == 0:
        ones = input.new_ones(input.shape[:-1])
        if input.requires_grad:  # its gradient is zero, and not missing
            ones = ones + values_of(input)[:0].sum()
        return Listing.of(ones, input.dim() - 1).sparse(Format()).diag_embed()
    if n == 1:
        return input.clone()
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half


def _register_idle_dropout(name: str) -> None:
    @implements(name)
    def rule(input: Tensor, p: float = 0.5, training: bool = False, *, train: bool = False) -> Any:
        return input if p == 0 or (0 < p <= 1 and not (training or train)) else NotImplemented


for _name in ("alpha_dropout", "feature_alpha_dropout", "feature_dropout"):
    _register_idle_dropout(_name)


# What anomaly detection asks of a gradient.
implements("_is_any_true")(lambda input: input.any())
implements("_is_all_true")(lambda input: input.all())
