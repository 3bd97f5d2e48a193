"""A tensor's entries spelled out, for the rules that move them about; see Note [Entries]."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, from_entries, group_by, take_rows
from sparse_dispatch._core.layout import COO, CSR, Format
from sparse_dispatch._core.pattern import Pattern, unravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.primitives.indices import true_positions


class Listing(NamedTuple):
    """Differentiable in `values`, whose duplicates add."""

    shape: tuple[int, ...]  # of the sparse dimensions
    ids: tuple[Tensor, ...]
    values: Tensor
    ordered: bool  # known to be distinct and in row-major order

    @staticmethod
    def of(x: Tensor, sparse_dims: int = 0) -> "Listing":
        """With at least that many sparse dimensions. A dense tensor has an entry at every position."""
        if not isinstance(x, SparseTensor):
            return Listing((), (), x.unsqueeze(0), True).spread(sparse_dims)
        pattern = x._pattern
        listing = Listing(pattern.shape, tuple(pattern.coordinates()), values_of(x), pattern.is_row_major)
        return listing.spread(sparse_dims)

    def spread(self, sparse_dims: int) -> "Listing":
        """Turns leading dense dimensions into sparse ones, until there are that many."""
        more = sparse_dims - len(self.shape)
        if more <= 0:
            return self
        nnz, sizes = self.values.size(0), tuple(self.values.shape[1 : 1 + more])
        count = math.prod(sizes)
        inner = unravel(torch.arange(count, device=self.values.device), sizes)
        ids = [t[:, None].expand(nnz, count) for t in self.ids] + [t.expand(nnz, count) for t in inner]
        flat = tuple(t.flatten() for t in ids)
        return Listing(self.shape + sizes, flat, self.values.flatten(0, more), self.ordered)

    def take(self, entries: Tensor, ordered: bool) -> "Listing":
        ids = tuple(t[entries] for t in self.ids)
        return Listing(self.shape, ids, take_rows(self.values, entries), ordered)

    def where(self, kept: Tensor) -> "Listing":
        return self.take(true_positions(kept)[0], self.ordered)

    def splice(self, start: int, stop: int, shape: Sequence[int], ids: Sequence[Tensor]) -> "Listing":
        """With other dimensions in place of those from `start` to `stop`."""
        return self._replace(
            shape=(*self.shape[:start], *shape, *self.shape[stop:]),
            ids=(*self.ids[:start], *ids, *self.ids[stop:]),
        )

    def permuted(self, dims: Sequence[int]) -> "Listing":
        shape, ids = tuple(self.shape[d] for d in dims), tuple(self.ids[d] for d in dims)
        return Listing(shape, ids, self.values, self.ordered and list(dims) == sorted(dims))

    def sparse(self, format: Format) -> SparseTensor:
        format = format.fitting(self.shape)
        if not self.shape:
            return from_entries(format, (), (), self.values)
        if format.layout == COO:
            return from_values(Pattern(COO, self.shape, self.ids, self.ordered), self.values)
        if format.layout == CSR and self.ordered:
            return from_values(Pattern.from_sorted(CSR, self.shape, self.ids), self.values)
        return from_entries(format, self.shape, self.ids, self.values)

    def tensor(self, format: Format) -> Tensor:
        """Dense if no sparse dimension is left."""
        return self.sparse(format) if self.shape else self.values.sum(0, dtype=self.values.dtype)


def with_sparse_dims(a: SparseTensor, sparse_dims: int) -> SparseTensor:
    """COO, unless `a` has that many already."""
    if sparse_dims == a._sparse_dims:
        return a
    if sparse_dims > a._sparse_dims:
        return Listing.of(a, sparse_dims).sparse(Format())
    shape, ids, values, _ = Listing.of(coalesced(a))
    groups = group_by(ids[:sparse_dims], shape[:sparse_dims], values)
    slices = values.new_zeros((groups.distinct.size(1), *a.shape[sparse_dims:]))
    slices = slices.index_put((groups.of_each_entry(), *ids[sparse_dims:]), values)
    return from_values(Pattern.coo(groups.distinct, shape[:sparse_dims], True), slices)
