"""Reordering and regrouping dimensions. The result is a view, which shares the values where it can."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import to_dense, zero_ids
from sparse_dispatch._core.layout import COO, Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import listed, same_shape, shape_only, wrap_dim, wrap_dims
from sparse_dispatch._core.pattern import ravel, unravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._core.views import Step, as_view
from sparse_dispatch._rules.shared.broadcast import before_broadcast, remember_source
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import surely


def _permuted(a: SparseTensor, order: list[int]) -> SparseTensor:
    # A dense dimension that moves in front of a sparse one becomes sparse.
    dims = next(k for k in range(a._sparse_dims, a.dim() + 1) if sorted(order[:k]) == list(range(k)))
    pattern, sparse_order, dense_order = a._pattern, order[:dims], [0, *(d - dims + 1 for d in order[dims:])]
    if dims == a._sparse_dims and (pattern.layout == COO or order[: dims - 2] == list(range(dims - 2))):
        values = values_of(a)
        return from_values(
            pattern.permuted(sparse_order), values.permute(dense_order) if values.dim() > 2 else values
        )
    listing = Listing.of(a, dims).permuted(sparse_order)
    keeps_matrices = dims == a._sparse_dims and sparse_order[-2:] == [dims - 2, dims - 1]
    listing = listing._replace(values=listing.values.permute(dense_order))
    return listing.sparse(pattern.format if keeps_matrices else Format())


@dataclass
class _Permute(Step):
    order: list[int]

    def apply(self, a: SparseTensor) -> Tensor:
        return _permuted(a, self.order)

    def undo(self, a: SparseTensor) -> Tensor:
        return _permuted(a, sorted(range(len(self.order)), key=self.order.__getitem__))

    def after(self, earlier: Step) -> tuple[Step, ...]:
        if isinstance(earlier, _Permute):
            return (_Permute([earlier.order[dim] for dim in self.order]),)
        return earlier, self


@implements("permute")
def permute(input: SparseTensor, *order: Any, dims: Sequence[int] | None = None) -> SparseTensor:
    dims = listed(order) if dims is None else dims
    if len(dims) != input.dim():
        raise OperandError(f"permute: {tuple(dims)} does not list the {input.dim()} dimensions of the tensor")
    dims = wrap_dims("permute", dims, input.dim())
    result: SparseTensor = as_view(_permuted(input, dims), input, _Permute(dims))
    if (source := before_broadcast(input)) is not input:
        remember_source(result, _permuted(source, dims))
    return result


def transposed_matrix(a: SparseTensor) -> SparseTensor:
    result: SparseTensor = as_view(
        from_values(a._pattern.permuted([1, 0]), values_of(a)), a, _Permute([1, 0])
    )
    return result


@implements("transpose", "swapdims", "swapaxes")
def transpose(input: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    first, second = (wrap_dim("transpose", dim, max(input.dim(), 1)) for dim in (dim0, dim1))
    return permute(input, [{first: second, second: first}.get(dim, dim) for dim in range(input.dim())])


@implements("t")
def t(input: SparseTensor) -> SparseTensor:
    if input.dim() > 2:
        raise OperandError(f"t: needs a tensor of at most 2 dimensions, not {input.dim()}; use transpose()")
    return transpose(input, 0, -1)


implements("T.__get__")(lambda a: permute(a, range(a.dim())[::-1]))
implements("mT.__get__")(lambda a: transpose(a, -2, -1) if a.dim() else a)


class _Conjugate(Step):
    def apply(self, a: SparseTensor) -> Tensor:
        return a.conj()

    undo = apply


def _conjugated(a: Any) -> Any:
    return as_view(a.conj(), a, _Conjugate()) if a.is_complex() else a


implements("H.__get__")(lambda a: _conjugated(a.t()))
implements("mH.__get__", "adjoint")(lambda a: _conjugated(a.mT))


@implements("movedim", "moveaxis")
def movedim(input: SparseTensor, source: Any, destination: Any) -> SparseTensor:
    shape_only(input).movedim(source, destination)  # checks the arguments
    rank = max(input.dim(), 1)
    moved, places = (wrap_dims("movedim", listed([dims]), rank) for dims in (source, destination))
    order = [dim for dim in range(rank) if dim not in moved]
    for place, dim in sorted(zip(places, moved, strict=True)):
        order.insert(place, dim)
    return permute(input, order[: input.dim()])


def _split_point(a: SparseTensor, shape: Sequence[int]) -> tuple[int, int]:
    """How many dimensions are sparse before and after a reshape. As many as possible stay dense."""
    for old in range(a._sparse_dims, a.dim()):
        for new in range(min(old, 1), len(shape)):
            if surely(math.prod(a.shape[old:]) == math.prod(shape[new:])) and not surely(a.numel() == 0):
                return old, new
    return a.dim(), len(shape)


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (m, n) in enumerate(zip(a, b, strict=False)) if not surely(m == n)), min(len(a), len(b))
    )


def reshaped(a: SparseTensor, shape: Sequence[int]) -> Tensor:
    """A compressed layout stays only if its matrices do: other offsets could take rows x columns."""
    if same_shape(a.shape, shape):
        return from_values(a._pattern, values_of(a))
    if not shape:
        return to_dense(a).reshape(())
    old, new = _split_point(a, shape)
    pattern, sparse, dense = a._pattern, tuple(shape[:new]), shape[new:]
    if old == a._sparse_dims:
        is_compressed = pattern.layout != COO and same_shape(pattern.shape[-2:], sparse[-2:])
        if same_shape(pattern.shape, sparse) or (is_compressed and not surely(a.numel() == 0)):
            return from_values(pattern.rebatched(sparse), values_of(a).reshape(pattern.nnz, *dense))
    listing = Listing.of(a, old)
    start = _common_length(listing.shape, sparse)
    end = _common_length(listing.shape[start:][::-1], sparse[start:][::-1])
    before, after = slice(start, old - end), sparse[start : new - end]
    flat = (
        ravel(listing.ids[before], listing.shape[before]) if listing.ids[before] else zero_ids(listing.values)
    )
    listing = listing.splice(start, old - end, after, unravel(flat, after))
    return listing._replace(values=listing.values.reshape(listing.values.size(0), *dense)).tensor(Format())


@dataclass
class Reshape(Step):
    old: Sequence[int]
    new: Sequence[int]

    def apply(self, a: SparseTensor) -> Tensor:
        return reshaped(a, self.new)

    def undo(self, a: SparseTensor) -> Tensor:
        return reshaped(a, self.old)

    def after(self, earlier: Step) -> tuple[Step, ...]:
        return (Reshape(earlier.old, self.new),) if isinstance(earlier, Reshape) else (earlier, self)


def _register_reshape(name: str) -> None:
    @implements(name)
    def rule(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
            return NotImplemented
        shape = getattr(shape_only(input), name)(
            *map(shape_only, args), **{k: shape_only(x) for k, x in kwargs.items()}
        ).shape
        if not isinstance(input, SparseTensor):
            return input.reshape(shape)
        return as_view(reshaped(input, shape), input, Reshape(input.shape, shape))


for _name in "reshape reshape_as view view_as flatten unflatten ravel squeeze unsqueeze".split():  # noqa: SIM905
    _register_reshape(_name)


def _moved_along(a: SparseTensor, dims: Sequence[int], move: Any) -> Tensor:
    """A copy in which move(ids, size, i) gives the new ids in the i-th of `dims`."""
    listing = Listing.of(a, max(dims, default=-1) + 1)
    for i, dim in enumerate(dims):
        size = listing.shape[dim]
        listing = listing.splice(dim, dim + 1, [size], [move(listing.ids[dim], size, i)])
    format = a._pattern.format if len(listing.shape) == a._sparse_dims else Format()
    return listing._replace(values=listing.values.clone(), ordered=False).sparse(format)


@implements("flip")
def flip(input: SparseTensor, *chosen: Any, dims: Sequence[int] | None = None) -> Tensor:
    dims = wrap_dims("flip", listed(chosen) if dims is None else dims, max(input.dim(), 1))
    return _moved_along(input, dims[: input.dim()], lambda ids, size, _: size - 1 - ids)


implements("flipud")(lambda input: flip(input, 0))
implements("fliplr")(lambda input: flip(input, 1))


@implements("roll")
def roll(input: SparseTensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = listed([shifts]), listed([() if dims is None else dims])
    if not dims and len(shifts) == 1:
        return input.flatten().roll(shifts, 0).reshape(input.shape)
    if len(shifts) != len(dims):
        raise OperandError(f"roll: there are {len(shifts)} shifts for {len(dims)} dimensions")
    dims = [wrap_dim("roll", dim, input.dim()) for dim in dims]
    return _moved_along(input, dims, lambda ids, size, i: (ids + shifts[i]) % torch.sym_max(size, 1))
