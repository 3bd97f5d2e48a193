"""Operators that only sparse tensors have, or that give them a layout of their own in stock PyTorch."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import group_by
from sparse_dispatch._core.inplace import become
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing, with_sparse_dims
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import check_shapes, plus_term
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import map_instances


@implements("hspmm")
def hspmm(mat1: Tensor, mat2: Tensor) -> Any:
    """The rows of the product in which `mat1` has entries."""
    if not isinstance(mat1, SparseTensor) or isinstance(mat2, SparseTensor):
        raise OperandError("hspmm: needs a sparse matrix and a dense one")
    check_shapes("hspmm", mat1, mat2, (2, 2))
    listing = Listing.of(mat1, 2)
    rows = group_by(listing.ids[:1], listing.shape[:1], listing.values)
    packed = listing.splice(0, 1, [rows.distinct.size(1)], [rows.of_each_entry()]).sparse(Format())
    return from_values(Pattern.coo(rows.distinct, listing.shape[:1], True), packed @ mat2)


@implements("smm")
def smm(input: Tensor, mat2: Tensor) -> Tensor:
    return with_sparse_dims(hspmm(input, mat2), 2)


@implements("sspaddmm")
def sspaddmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return plus_term("sspaddmm", input, smm(mat1, mat2), beta, alpha)


@implements("view_as_real")
def view_as_real(input: SparseTensor) -> Tensor:
    return from_values(input._pattern, torch.view_as_real(values_of(input)))


@implements("view_as_complex")
def view_as_complex(input: SparseTensor) -> Tensor:
    if not input.dim() or input.size(-1) != 2:
        raise OperandError(
            f"view_as_complex: the last dimension must have size 2, in shape {tuple(input.shape)}"
        )
    a = with_sparse_dims(input, min(input._sparse_dims, input.dim() - 1))
    return from_values(a._pattern, torch.view_as_complex(values_of(a).contiguous()))


def _register_resize(name: str) -> None:
    @implements(name)
    def resize(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor):
            raise OperandError(f"{name}: a native tensor cannot take the shape of a wrapped one; unwrap that")
        native, args, kwargs = map_instances(
            SparseTensor, unwrap_tensor, (input.detach().clone(), args, kwargs)
        )
        return become(name, input, wrap_tensor(getattr(native, name)(*args, **kwargs)))


for _name in ("sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_", "resize_as_", "resize_"):
    _register_resize(_name)
