"""Reordering dimensions. The result shares the values."""

from collections.abc import Sequence
from typing import Any

from sparse_dispatch._autograd import from_values, values_of
from sparse_dispatch._checks import wrap_dim, wrap_dims
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError


@implements("permute")
def permute(input: SparseTensor, *listed: Any, dims: Sequence[int] | None = None) -> Any:
    if dims is None:
        dims = listed[0] if len(listed) == 1 and isinstance(listed[0], Sequence) else listed
    if len(dims) != input.dim():
        raise OperandError(f"permute: {tuple(dims)} does not list the {input.dim()} dimensions of the tensor")
    order, sparse_dims = wrap_dims("permute", dims, input.dim()), input.sparse_dim()
    if max(order[:sparse_dims]) >= sparse_dims:
        return NotImplemented
    values = values_of(input)
    if input.dense_dim() > 1:
        values = values.permute(0, *(dim - sparse_dims + 1 for dim in order[sparse_dims:]))
    return from_values(input._pattern.permuted(order[:sparse_dims]), values)


@implements("transpose", "swapdims", "swapaxes")
def transpose(input: SparseTensor, dim0: int, dim1: int) -> Any:
    order = list(range(input.dim()))
    first, second = wrap_dim("transpose", dim0, len(order)), wrap_dim("transpose", dim1, len(order))
    order[first], order[second] = second, first
    return permute(input, order)


@implements("t")
def t(input: SparseTensor) -> Any:
    if input.dim() > 2:
        raise OperandError(f"t: needs a tensor of at most 2 dimensions, not {input.dim()}; use transpose()")
    return transpose(input, 0, -1)


implements("T.__get__")(lambda a: permute(a, range(a.dim())[::-1]))
implements("mT.__get__")(lambda a: transpose(a, -2, -1))
implements("H.__get__")(lambda a: a.t().conj())
implements("mH.__get__", "adjoint")(lambda a: a.mT.conj())
