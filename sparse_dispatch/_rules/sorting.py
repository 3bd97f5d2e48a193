"""Sorting along a dimension, and the elements of given ranks. Absent entries count as zeros.

Of equal elements the first comes first. The rules find positions, and `gather` gives the gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.deferred import Deferred
from sparse_dispatch._core.entries import coalesced, in_format, zero_ids
from sparse_dispatch._core.layout import CSR, Format
from sparse_dispatch._core.listing import Listing, with_sparse_dims
from sparse_dispatch._core.operands import wrap_dim
from sparse_dispatch._core.pattern import Pattern, ravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.extremes import WithGradientOf
from sparse_dispatch._rules.products import LONGEST_DENSE_SIDE, is_matrix, matrix_of, operands_of
from sparse_dispatch._rules.reductions import reduction
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.library import needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.product_topk import product_topk
from sparse_dispatch.lowering.primitives.ranks import columns_at_ranks, ranks_of_entries
from sparse_dispatch.lowering.primitives.sparse_product import sampled_sparse_dot
from sparse_dispatch.lowering.torch_internals import is_readable, surely

_EAGER_POSITIONS = 1 << 20


class _Rows:
    """The slices along one dimension, as the rows of a matrix."""

    def __init__(self, name: str, a: SparseTensor, dim: int) -> None:
        if a.is_complex():
            raise OperandError(f"{name}: complex numbers have no order")
        self.source, self.dim = a, wrap_dim(name, dim, a.dim())
        moved: Any = with_sparse_dims(a, a.dim()).movedim(self.dim, -1)
        self.listing = Listing.of(coalesced(in_format(moved, Format())))
        *self.batch, self.size = self.listing.shape
        self.count, values = math.prod(self.batch), self.listing.values.detach()
        row = ravel(self.listing.ids[:-1], self.batch) if self.batch else zero_ids(values)
        self._matrix = row, self.listing.ids[-1], values.clone(), self.count, self.size

    def arange(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self.source.device)[None]

    def nans(self) -> Tensor:
        """How many each row has, as a column."""
        row, _, values = self._matrix[:3]
        return row.new_zeros(self.count).index_add(0, row, values.isnan().long())[:, None]

    def shaped(self, x: Tensor) -> Tensor:
        return x.expand(self.count, -1).reshape(*self.batch, x.size(1)).movedim(-1, self.dim).contiguous()

    def positions(self, ranks: Tensor, descending: bool = False) -> Tensor:
        return self.shaped(columns_at_ranks(*self._matrix, descending, ranks))

    def elements(self, ranks: Tensor, descending: bool = False, keepdim: bool = True) -> Any:
        found = self.source.gather(self.dim, positions := self.positions(ranks, descending)), positions
        return found if keepdim else tuple(x.squeeze(self.dim) for x in found)

    def sorted(self, descending: bool) -> Tensor:
        ids = (*self.listing.ids[:-1], ranks_of_entries(*self._matrix, descending))
        listing = self.listing._replace(ids=ids, values=self.listing.values.clone(), ordered=False)
        last = len(self.batch)
        listing = listing.permuted([*range(self.dim), last, *range(self.dim, last)])
        return listing.sparse(Format() if self.source.dense_dim() else self.source._pattern.format)


@reduction(torch.sort, "sort")
def sort(input: SparseTensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    rows = _Rows("sort", input, dim)

    def positions() -> Tensor:
        return rows.positions(rows.arange(0, rows.size), descending)

    is_large = is_readable(input._stored) and input.numel() > _EAGER_POSITIONS
    indices = Deferred.of(positions, input.shape, torch.int64, input.device) if is_large else positions()
    return torch.return_types.sort((rows.sorted(descending), indices))


@reduction(torch.argsort, "argsort")
def argsort(input: SparseTensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Tensor:
    rows = _Rows("argsort", input, dim)
    return rows.positions(rows.arange(0, rows.size), descending)


@reduction(torch.msort, "msort")
def msort(input: SparseTensor) -> Tensor:
    return _Rows("msort", input, 0).sorted(False)


def can_select_from(*factors: Any) -> bool:
    """Whether `topk_of_product` takes them."""
    return all(
        is_matrix(x) and x.is_floating_point() and not any(surely(n > LONGEST_DENSE_SIDE) for n in x.shape)
        for x in factors
    )


def topk_of_product(a: Any, b: Any, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """(a @ b).topk(k, dim), in memory that follows k. In half precision it ranks before it rounds."""
    if dim == 0:
        values, indices = topk_of_product(b.t(), a.t(), k, 1, largest)
        return values.t().contiguous(), indices.t().contiguous()
    a, b = operands_of("matmul", a, b)
    left, right, sizes = matrix_of(a, b), matrix_of(b, a), (a.size(0), a.size(1), b.size(1))
    detached = (x.with_values(x.values.detach()) for x in (left, right))
    values, indices = product_topk(*(part for x in detached for part in x), *sizes, k, largest)
    if needs_autograd(left.values, right.values):
        chosen = Entries(torch.arange(sizes[0] + 1, device=a.device) * k, indices.flatten().clone(), "csr")
        dots = sampled_sparse_dot(chosen, left, right.transposed(), sizes)
        values = WithGradientOf.apply(values, dots.view(values.shape))
    return values.to(a.dtype), indices


def _identity(size: int, like: SparseTensor) -> SparseTensor:
    ids = torch.arange(size + 1, device=like.device)
    return from_values(
        Pattern.compressed(CSR, (size, size), ids, ids[:-1].clone()), like._stored.new_ones(size)
    )


@reduction(torch.topk, "topk")
def topk(input: SparseTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    size = input.size(dim := wrap_dim("topk", dim, input.dim()))
    if surely(k < 0) or surely(k > size):
        raise OperandError(f"topk: there are no {k} elements in a dimension of size {size}")
    if not (can_select_from(input) and input.is_cpu):
        rows = _Rows("topk", input, dim)
        return torch.return_types.topk(rows.elements(rows.arange(0, k), largest))
    a, identity = input.detach(), _identity(input.size(1 - dim), input)
    with torch.autocast("cpu", enabled=False):  # the kernel for products selects, and sorts nothing
        left, right = (identity, a) if dim else (a, identity)
        values, indices = topk_of_product(left, right, k, dim, largest)
    needs_history = needs_autograd(values_of(input))
    return torch.return_types.topk((input.gather(dim, indices) if needs_history else values, indices))


@reduction(torch.kthvalue, "kthvalue")
def kthvalue(input: SparseTensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    rows = _Rows("kthvalue", input, dim)
    if surely(k < 1) or surely(k > rows.size):
        raise OperandError(f"kthvalue: there is no element number {k} in a dimension of size {rows.size}")
    return torch.return_types.kthvalue(rows.elements(rows.arange(k - 1, k), keepdim=keepdim))


def _register_median(name: str, skips_nan: bool) -> None:
    @reduction(getattr(torch, name), name)
    def median(input: SparseTensor, dim: int | None = None, keepdim: bool = False) -> Any:
        a: Any = coalesced(input).flatten() if dim is None else input
        rows = _Rows(name, a, dim or 0)
        numbers = rows.size - (nans := rows.nans())
        middle = ((numbers - 1) // 2).clamp_min(0)
        found = rows.elements(middle if skips_nan else middle.where(nans == 0, numbers), keepdim=keepdim)
        if dim is not None:
            return getattr(torch.return_types, name)(found)
        best, values = found[0].reshape(()), rows.listing.values
        if not needs_autograd(values):
            return best
        tied = (values == best) | (values.isnan() & best.isnan())  # these share the gradient
        ties = tied.sum() + (rows.size - values.size(0)) * (best == 0)
        return WithGradientOf.apply(best.detach(), values.where(tied, 0).sum() / ties)


_register_median("median", False)
_register_median("nanmedian", True)
