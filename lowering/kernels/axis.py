"""Checked copies of index tensors, and the cache through which a tensor finds its copy again.

Note [Kernels read checked copies]
A kernel that does not check indices as it reads them reads an Axis: a private copy, narrowed to 32 bits where
that fits, and checked when it was taken. The Axis also keeps what is costly to derive, such as the grouping
that a transposed product needs.

On a GPU each use takes a new one; see Note [The device decides]. Elsewhere an Axis is found by the address of
the caller's tensor, or among the latest few, and is used only if the contents agree.
Version counters would not do: a native sparse tensor does not share them with the tensors that it was
built from, and NumPy, `.data` and Inductor's reuse of buffers all write without counting.

Nothing cached here may be returned from an operator, because Inductor overwrites buffers that it owns.
"""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES, index_dtype
from sparse_dispatch.lowering.errors import IndexRangeError, PatternError
from sparse_dispatch.lowering.kernels.groupings import grouping_of
from sparse_dispatch.lowering.kernels.indices import (
    copy_if_valid,
    expand_offsets,
    offsets_of,
    same_indices,
    sort_keys,
)
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_triton

T = TypeVar("T")

# An entry normally goes with its tensor's storage. This bounds the many slices of a long-lived one.
_MOST_BY_ADDRESS = 256
# The latest few outlive their tensors, for models that rebuild equal indices on every step.
_MOST_RECENT, _MOST_RECENT_ENTRIES = 8, 1 << 24


class Grouping(NamedTuple):
    """Group i holds the entries order[offsets[i] : offsets[i + 1]]; no order means as stored."""

    offsets: Tensor
    order: Tensor | None


class Axis:
    """The coordinates of `nnz` entries along one dimension of length `size`.

    `stored` holds one id for each entry, or offsets if `compressed`. None means that entry k has id k.
    """

    original: Tensor | None = None  # on a GPU, what `stored` was copied from

    def __init__(
        self, stored: Tensor | None, size: int, nnz: int, device: torch.device, compressed: bool = False
    ) -> None:
        self.stored, self.size, self.nnz, self.device, self.compressed = stored, size, nnz, device, compressed
        self._derived: weakref.WeakKeyDictionary[Axis, dict[Hashable, Any]] = weakref.WeakKeyDictionary()

    def holds(self, indices: Tensor) -> bool:
        return self.stored is not None and same_indices(indices, self.stored)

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
        if runs_triton(self.device):
            return Grouping(*grouping_of(self.stored, self.size, self.original))
        ids, order = (self.stored, None) if self.in_order else sort_keys(self.stored, self.size)
        return Grouping(offsets_of(ids, self.size, index_dtype(self.nnz)), order)

    @cached_property
    def longest_group(self) -> int:
        if self.stored is None or not self.size:
            return min(self.size, 1)
        return int(self.grouping.offsets.diff().max())

    def derive(self, key: Hashable, other: "Axis", compute: Callable[[], T]) -> T:
        """compute(), remembered for as long as both axes live."""
        results = self._derived.get(other)
        if results is None:
            results = self._derived.setdefault(other, {})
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


def ids_or_error(
    ids: Tensor, size: int, dtype: torch.dtype, problem: Callable[[int, int], str], from_end: bool = False
) -> Tensor:
    """A copy. problem(id, position) words the error for the first that is out of range."""
    if (copy := copy_if_valid(ids, size, dtype)) is not None:
        return copy
    outside = (ids.long() < -size * from_end) | (ids.long() >= size)
    if not outside.any():
        return ids.long().remainder(size).to(dtype).contiguous()
    position = int(outside.nonzero()[0])
    raise IndexRangeError(problem(int(ids[position]), position))


def _offsets_or_error(offsets: Tensor, nnz: int, name: str, dtype: torch.dtype) -> Tensor:
    if int(offsets[0]) != 0:
        raise PatternError(f"{name} offsets must start at 0, but start at {int(offsets[0])}")
    copy = copy_if_valid(offsets, nnz + 1, dtype, are_offsets=True)
    if copy is not None and int(offsets[-1]) == nnz:
        return copy
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.nonzero()[0])
        raise PatternError(
            f"{name} offsets must not decrease, but go from {int(offsets[at])} to {int(offsets[at + 1])} "
            f"at {name} {at}"
        )
    raise PatternError(
        f"{name} offsets must end at the number of entries, {nnz}, but end at {int(offsets[-1])}"
    )


def asserted_ids(ids: Tensor, size: int, dtype: torch.dtype, what: str, form: str = "ids") -> Tensor:
    """A copy on a GPU, where a bad id fails a device-side assertion."""
    problem = f"{what} is out of range for a dimension of size {size}"
    if not size and len(ids) and form != "terms":  # no id could stand in for a bad one
        raise IndexRangeError(problem)
    copy: Tensor = kernels_on(ids.device).asserted_copy(ids, size, dtype, problem, form)
    return copy


def checked_offsets(
    offsets: Tensor, size: int, nnz: int, name: str, dtype: torch.dtype, wait: bool = False
) -> Tensor:
    """A copy. On a GPU, bad offsets fail a device-side assertion, unless the host is to `wait` and raise."""
    if offsets.numel() != size + 1 or size < 0:
        raise PatternError(f"{size} {name}s need {size + 1} {name} offsets, but there are {offsets.numel()}")
    if wait or not runs_triton(offsets.device):
        return _offsets_or_error(offsets, nnz, name, dtype)
    problem = f"{name} offsets must run from 0 to the number of entries, {nnz}, and not decrease"
    copy: Tensor = kernels_on(offsets.device).asserted_copy(offsets, nnz + 1, dtype, problem, "offsets")
    return copy


def _checked_copy(
    indices: Tensor, size: int, nnz: int, compressed: bool, name: str, from_end: bool, wait: bool
) -> Axis:
    if indices.dim() != 1 or indices.dtype not in INDICES:
        raise PatternError(
            f"{name} indices must be 1-D int32 or int64, not {indices.dim()}-D {indices.dtype}"
        )
    if compressed:
        copy = checked_offsets(indices, size, nnz, name, index_dtype(nnz), wait)
    elif indices.numel() != nnz:
        raise PatternError(f"there are {indices.numel()} {name} indices for {nnz} entries")
    elif wait:
        problem = f"{name} index {{}} (entry {{}}) is out of range for a dimension of size {size}".format
        copy = ids_or_error(indices, size, index_dtype(size), problem, from_end)
    else:
        form = "from_end" if from_end else "ids"
        copy = asserted_ids(indices, size, index_dtype(size), f"a {name} index", form)
    return Axis(copy, size, nnz, indices.device, compressed)


_by_address: OrderedDict[Hashable, tuple[Axis, object]] = OrderedDict()
_recent: tuple[tuple[Hashable, Axis], ...] = ()


def _remember(kind: Hashable, axis: Axis) -> None:
    global _recent
    kept = [(kind, axis), *(pair for pair in _recent if pair[1] is not axis)][:_MOST_RECENT]
    while sum(held.nnz for _, held in kept) > _MOST_RECENT_ENTRIES:
        kept.pop()
    _recent = tuple(kept)


def axis_of(
    indices: Tensor,
    size: int,
    nnz: int,
    compressed: bool,
    name: str,
    from_end: bool = False,
    wait: bool = False,
) -> Axis:
    """The checked Axis for an index tensor; `name` is what an error calls its dimension.

    With `from_end`, negative ids count from the end. Their copy never equals them, so it is not reused.
    On a GPU, bad indices fail a device-side assertion, unless the host is to `wait` and raise.
    """
    if runs_triton(indices.device):
        fresh = _checked_copy(indices, size, nnz, compressed, name, from_end, wait)
        fresh.original = indices
        return fresh
    kind = (indices.shape, indices.dtype, indices.device, size, nnz, compressed)
    key = (indices.data_ptr(), kind)
    entry = _by_address.pop(key, None)
    if entry is not None and entry[0].holds(indices):
        _by_address[key] = entry
        return entry[0]

    axis = next((axis for k, axis in _recent if k == kind and axis.holds(indices)), None)
    axis = axis or _checked_copy(indices, size, nnz, compressed, name, from_end, wait=True)
    _remember(kind, axis)
    forget = _by_address.pop  # bound now: a storage can outlive this module's globals
    _by_address[key] = axis, weakref.ref(indices.untyped_storage(), lambda _: forget(key, None))
    if len(_by_address) > _MOST_BY_ADDRESS:
        with contextlib.suppress(KeyError):  # another thread got there first
            _by_address.popitem(last=False)
    return axis


def axes_of(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, wait: bool = False
) -> list[Axis]:
    """One Axis for each sparse dimension; dimension `compressed` is given by offsets."""
    nnz = indices[1 if compressed == 0 else 0].numel()
    names = ("row", "column") if len(sizes) == 2 else [f"dimension {dim}" for dim in range(len(sizes))]
    return [
        axis_of(tensor, size, nnz, dim == compressed, name, wait=wait)
        for dim, (tensor, size, name) in enumerate(zip(indices, sizes, names, strict=True))
    ]


def strictly_increasing(axes: Sequence[Axis]) -> bool:
    """Whether the entries are sorted by these axes, the first being the major one, with no duplicate."""

    def compute() -> bool:
        rises = axes[-1].ids[1:] > axes[-1].ids[:-1]
        for axis in reversed(axes[:-1]):
            step = axis.ids.diff()
            rises = (step > 0) | ((step == 0) & rises)
        return bool(rises.all())

    return axes[0].derive(("increasing", *map(weakref.ref, axes[1:-1])), axes[-1], compute)
