"""The checked indices that kernels read, and what is costly to derive from them."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES, index_dtype
from sparse_dispatch.lowering.kernels.indices import (
    expand_offsets,
    group_few_ids,
    offsets_of,
    same_indices,
    sort_keys,
)
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_triton
from sparse_dispatch.lowering.torch_internals import surely

T = TypeVar("T")
PIECE, RECORD = 128, 5  # entries of a long row, and numbers of a schedule; see triton/schedule.py


def schedule_dtype(size: int, nnz: int) -> torch.dtype:
    return torch.int32 if surely(size < 2**31) and surely(nnz + PIECE < 2**31) else torch.int64


class Grouping(NamedTuple):
    """Group i holds the entries order[offsets[i] : offsets[i + 1]]; no order means as stored."""

    offsets: Tensor
    order: Tensor | None


class Axis:
    """The coordinates of `nnz` entries along one dimension of length `size`.

    `stored` is private, checked, contiguous, and 32 bits wide where that fits. It holds one id for each
    entry, or offsets if `compressed`. None means that entry k has id k.
    """

    _derived: "weakref.WeakKeyDictionary[Axis, dict[Hashable, Any]] | None" = None

    def __init__(
        self, stored: Tensor | None, size: int, nnz: int, device: torch.device, compressed: bool = False
    ) -> None:
        self.stored, self.size, self.nnz, self.device, self.compressed = stored, size, nnz, device, compressed

    def holds(self, indices: Tensor) -> bool:
        stored = self.stored
        is_alike = stored is not None and (indices.shape, indices.device) == (stored.shape, self.device)
        return is_alike and indices.dtype in INDICES and same_indices(indices, stored)  # type: ignore[arg-type]

    def stored_as(self, dtype: torch.dtype) -> Tensor:
        stored = self.stored
        assert stored is not None
        return stored if dtype == stored.dtype else self.derive(dtype, self, lambda: stored.to(dtype))

    def _arange(self, end: int) -> Tensor:
        return torch.arange(end, dtype=index_dtype(end), device=self.device)

    @cached_property
    def ids(self) -> Tensor:
        if self.stored is None:
            return self._arange(self.nnz)
        if self.compressed:
            return expand_offsets(self.stored, self.nnz, index_dtype(self.size))
        return self.stored

    @cached_property
    def in_order(self) -> bool:
        return self.compressed or self.stored is None or bool((self.stored[1:] >= self.stored[:-1]).all())

    @cached_property
    def grouping(self) -> Grouping:
        if self.stored is None:
            return Grouping(self._arange(self.nnz + 1), None)
        if self.compressed:
            return Grouping(self.stored, None)
        if found := group_few_ids(self.stored, self.size):
            vars(self).update(in_order=found[1] is None, longest_group=found[2])
            return Grouping(*found[:2])
        is_sorted = not runs_triton(self.device) and self.in_order  # asking a GPU would make the host wait
        ids, order = (self.stored, None) if is_sorted else sort_keys(self.stored, self.size)
        return Grouping(offsets_of(ids, self.size, index_dtype(self.nnz)), order)

    @cached_property
    def schedule(self) -> Tensor:
        """How a GPU's programs share the groups."""
        return kernels_on(self.device).schedule(self)  # type: ignore[no-any-return]

    @property
    def piece_count(self) -> int:
        return 0 if self.stored is None else self.nnz // PIECE

    @cached_property
    def longest_group(self) -> int:
        if self.stored is None or not self.size:
            return min(self.size, 1)
        return int(self.grouping.offsets.diff().max())

    def derive(self, key: Hashable, other: "Axis", compute: Callable[[], T]) -> T:
        """compute(), remembered for as long as both axes live."""
        if (derived := self._derived) is None:
            derived = vars(self).setdefault("_derived", weakref.WeakKeyDictionary())
        if (results := derived.get(other)) is None:
            results = derived.setdefault(other, {})
        if key not in results:
            results.setdefault(key, compute())  # another thread may be using its own by now
        result: T = results[key]
        return result

    def grouped_ids(self, other: "Axis") -> Tensor | None:
        """The ids of `other`, in the order of this axis's grouping. None stands for 0, 1, 2, ..."""
        order = None if self.stored is None else self.grouping.order
        if other.stored is None:
            return order
        return (
            other.ids
            if order is None
            else self.derive("ids", other, lambda: other.ids.index_select(0, order))
        )


class PreparedAxis(Axis):
    """One whose derived arrays a graph has computed; see Note [Prepared patterns]."""

    visited: Tensor | None = None  # its ids, in the order of the grouping of the kernel's first axis

    def grouped_ids(self, other: Axis) -> Tensor | None:
        if isinstance(other, PreparedAxis) and other.visited is not None:
            return other.visited
        return super().grouped_ids(other)


def derived_from(axes: Sequence[Axis], key: Hashable, compute: Callable[[], T]) -> T:
    """compute(), remembered for as long as all of the axes live."""
    return axes[0].derive((key, len(axes), *map(weakref.ref, axes[1:-1])), axes[-1], compute)


def strictly_increasing(axes: Sequence[Axis]) -> bool:
    """Whether the entries are sorted by these axes, the first being the major one, with no duplicate."""

    def compute() -> bool:
        rises = axes[-1].ids[1:] > axes[-1].ids[:-1]
        for axis in reversed(axes[:-1]):
            step = axis.ids.diff()
            rises = (step > 0) | ((step == 0) & rises)
        return bool(rises.all())

    return derived_from(axes, "increasing", compute)
