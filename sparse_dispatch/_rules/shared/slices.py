"""The slices of a sparse tensor that a reduction turns into one number each."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, group_by, sum_rows, summable, take_rows, zero_ids
from sparse_dispatch._core.layout import COO
from sparse_dispatch._core.operands import same_shape, wrap_dims
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.broadcast import before_broadcast, broadcast
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.torch_internals import surely

Dims = int | Sequence[int] | None


def reduced_dims(name: str, a: Tensor, dim: Dims) -> list[int]:
    listed = dim if dim is None or isinstance(dim, Sequence) else [dim]
    return sorted(wrap_dims(name, listed, a.dim())) if listed else list(range(a.dim()))


class Slices:
    """`values` is entries x elements of a slice in each x the dense dimensions that are kept.

    A result is slices x those dimensions. It stands for a dense tensor, as `a @ ones` does, if at most one of
    several sparse dimensions is left. Otherwise it stands for a sparse one, and lacks the empty slices.
    """

    def __init__(
        self,
        a: SparseTensor,
        dims: Sequence[int],
        keepdim: bool = False,
        *,
        linear: bool = False,
        stay_sparse: bool = False,
    ) -> None:
        self._dims, self._keepdim, self._final_shape = dims, keepdim, self._reduced(a.shape, dims, keepdim)
        source = before_broadcast(a)
        # How often a broadcast would have repeated each element of a slice.
        self.copies = math.prod(a.size(dim) for dim in dims if surely(source.size(dim) == 1))
        self.source = source = summable(source) if linear else coalesced(source)
        self.size = math.prod(source.size(dim) for dim in dims)
        pattern, values = source._pattern, values_of(source)
        sparse_dims = len(pattern.shape)
        inside = [dim - sparse_dims + 1 for dim in dims if dim >= sparse_dims]
        outside = [dim for dim in range(1, values.dim()) if dim not in inside]
        sizes = math.prod(values.size(dim) for dim in inside), *(values.size(dim) for dim in outside)
        self._order = [0, *inside, *outside]
        self.values = values.permute(self._order).reshape(pattern.nnz, *sizes)

        self._kept = kept = [dim for dim in range(sparse_dims) if dim not in dims]
        self.entries: Entries | None = None  # if each entry is a slice, or all are one
        self._distinct: Tensor | None = None
        self.count = pattern.nnz if kept else 1
        if len(kept) == 1 < sparse_dims and not stay_sparse:
            self.entries, self.count = pattern.entries_along(kept[0]), pattern.shape[kept[0]]
        elif 0 < len(kept) < sparse_dims:
            ids = pattern.coordinates()
            groups = group_by([ids[dim] for dim in kept], [pattern.shape[dim] for dim in kept], values)
            self.entries, self._distinct = Entries(groups.of_each_entry(), None), groups.distinct
            self.count = groups.distinct.size(1)

    @staticmethod
    def _reduced(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> tuple[int, ...]:
        return tuple(
            1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims
        )

    @property
    def are_whole_entries(self) -> bool:
        return self.entries is None and bool(self._kept)

    @property
    def is_one(self) -> bool:
        return not self._kept

    @cached_property
    def of_each_entry(self) -> Tensor:
        if self.entries is None:
            return (
                torch.arange(self.count, device=self.values.device) if self._kept else zero_ids(self.values)
            )
        row = self.entries.row
        assert row is not None
        return self.source._pattern.ids(self._kept[0]) if self.entries.layout == "csr" else row.long()

    def total(self, x: Tensor) -> Tensor:
        """`x` is like `values`."""
        if self.is_one:
            return x.sum((0, 1), dtype=x.dtype).unsqueeze(0)
        x = x.squeeze(1) if surely(x.size(1) == 1) else x.sum(1, dtype=x.dtype)
        return x if self.entries is None else sum_rows(self.entries, x, self.count)

    def scattered(self, x: Tensor, how: str, empty: float = 0) -> Tensor:
        """`scatter_reduce` over the stored elements."""
        x = (
            x.squeeze(1)
            if surely(x.size(1) == 1)
            else x.prod(1, dtype=x.dtype)
            if how == "prod"
            else getattr(x, how)(1)
        )
        index = self.of_each_entry.view(-1, *[1] * (x.dim() - 1)).expand(x.shape)
        return x.new_full((self.count, *x.shape[1:]), empty).scatter_reduce(
            0, index, x, how, include_self=False
        )

    def each(self, result: Tensor) -> Tensor:
        """A result at each entry, so that it broadcasts with `values`."""
        return (result if self.entries is None else take_rows(result, self.of_each_entry)).unsqueeze(1)

    def absent(self) -> Tensor:
        """How many elements of each slice are not stored. It broadcasts with a result."""
        ones = torch.ones_like(self.of_each_entry)
        stored = ones.new_zeros(self.count).index_add(0, self.of_each_entry, ones) * self.values.size(1)
        return (self.size - stored).view(self.count, *[1] * (self.values.dim() - 2))

    def tensor(self, result: Tensor) -> Tensor:
        pattern, shape = self.source._pattern, self._reduced(self.source.shape, self._dims, self._keepdim)
        if self._distinct is not None:
            kept, zeros = dict(zip(self._kept, self._distinct.unbind(), strict=True)), zero_ids(result)
            ids = [kept.get(dim, zeros) for dim in range(len(pattern.shape)) if self._keepdim or dim in kept]
            pattern = Pattern(COO, shape[: len(ids)], tuple(ids), True)
        elif not self.are_whole_entries:
            dense = result.reshape(shape)
            return (
                dense
                if same_shape(shape, self._final_shape)
                else dense.expand(self._final_shape).contiguous()
            )
        values = result.reshape(self.count, *shape[len(pattern.shape) :])
        return broadcast(from_values(pattern, values), self._final_shape)

    def like_source(self, x: Tensor) -> SparseTensor:
        """The inverse of `values`."""
        stored, order = self.source._stored, self._order
        x = x.reshape([stored.size(dim) for dim in order])
        return from_values(self.source._pattern, x.permute([order.index(dim) for dim in range(len(order))]))
