"""Diagonals and triangles."""

from typing import Any

from torch import Tensor

from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import shape_only, wrap_dims
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError


@implements("diagonal")
def diagonal(input: SparseTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    first, second = wrap_dims("diagonal", (dim1, dim2), input.dim())
    length = shape_only(input).diagonal(offset, first, second).size(-1)
    listing = Listing.of(input, input.dim())
    listing = listing.where(listing.ids[second] - listing.ids[first] == offset)
    others = [dim for dim in range(input.dim()) if dim not in (first, second)]
    listing = listing.permuted([*others, first, second])
    return listing.splice(
        len(others), input.dim(), [length], [listing.ids[-2 if offset >= 0 else -1]]
    ).tensor(Format())


implements("linalg_diagonal")(lambda A, *, offset=0, dim1=-2, dim2=-1: diagonal(A, offset, dim1, dim2))


@implements("diag_embed")
def diag_embed(input: SparseTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    places = wrap_dims("diag_embed", (dim1, dim2), input.dim() + 1)
    listing = Listing.of(input, input.dim())
    size, ids = listing.shape[-1] + abs(offset), listing.ids[-1]
    listing = listing.splice(
        input.dim() - 1, input.dim(), [size, size], [ids + max(-offset, 0), ids + max(offset, 0)]
    )
    return listing._replace(values=listing.values.clone()).sparse(Format()).movedim((-2, -1), places)


@implements("diag")
def diag(input: SparseTensor, diagonal: int = 0) -> Tensor:
    if input.dim() not in (1, 2):
        raise OperandError(f"diag: needs a vector or a matrix, not {input.dim()} dimensions")
    return input.diagonal(diagonal) if input.dim() == 2 else diag_embed(input, diagonal)


@implements("trace")
def trace(input: SparseTensor) -> Tensor:
    if input.dim() != 2:
        raise OperandError(f"trace: needs a matrix, not {input.dim()} dimensions")
    return diagonal(input).sum()


def _register_triangle(name: str, keeps: Any) -> None:
    @implements(name)
    def triangle(input: SparseTensor, diagonal: int = 0) -> Tensor:
        if input.dim() < 2:
            raise OperandError(f"{name}: needs at least 2 dimensions, not {input.dim()}")
        listing = Listing.of(input, input.dim())
        listing = listing.where(keeps(listing.ids[-1] - listing.ids[-2], diagonal))
        return listing.sparse(Format() if input.dense_dim() else input._pattern.format)


_register_triangle("tril", Tensor.le)
_register_triangle("triu", Tensor.ge)
