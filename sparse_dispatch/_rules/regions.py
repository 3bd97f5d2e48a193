"""The positions that an index selects, described without listing them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import differ
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.indexing import is_mask, nonzero, require_integers, spelled_out
from sparse_dispatch._rules.shared.elementwise import result_shape
from sparse_dispatch.lowering.errors import IndexRangeError, OperandError
from sparse_dispatch.lowering.primitives.group import Groups, group, locate
from sparse_dispatch.lowering.primitives.indices import chosen_ids, true_positions
from sparse_dispatch.lowering.torch_internals import surely


class _Range(NamedTuple):
    start: Any  # a number, or a 0-D tensor
    length: int
    step: int = 1


def _range_of(item: slice, size: int) -> _Range:
    line = torch.empty(size, dtype=torch.bool, device="meta")
    return _Range(
        size - line[item.start :].size(0), line[item].size(0), 1 if item.step is None else item.step
    )


class Region:
    """Where a[key] lies in `a`: a range in some dimensions, times a list of positions in the others.

    Its own shape is that of a[key], behind a dimension of size 1 that makes an element a list of entries too.
    """

    def __init__(self, name: str, a: SparseTensor, key: Any) -> None:
        self._name, self._sizes, self._device = name, tuple(a.shape), a.device
        self._ranges: dict[int, _Range] = {}
        self._indices: list[tuple[int | None, Tensor]] = []  # a 0-D mask indexes no dimension
        self._axes: list[int | None] = [None]  # the dimension whose range each axis of the region spans
        self._places: list[int] = []  # the axis before which each index tensor stood
        self._may_repeat = False
        dim, self.dims = 0, a._sparse_dims  # the dense dimensions behind `dims` are written whole
        for item in spelled_out(key, a.dim()):
            dim += self._add(item, dim)
            if not isinstance(item, slice) or dim - 1 in self._ranges:
                self.dims = max(self.dims, dim)
        self._axes += range(dim, a.dim())
        lengths = [1 if d is None else self._range(d).length for d in self._axes]
        try:
            self._index_shape = result_shape(name, [t for _, t in self._indices])
        except OperandError as error:
            raise IndexError(str(error)) from None
        self._indices = [(d, self._checked(t, d)) for d, t in self._indices]
        # As in NumPy, the shape of the index tensors replaces adjacent dimensions, or else goes first.
        self._place = self._places[0] if len(set(self._places)) == 1 else 1
        self.shape = (*lengths[: self._place], *self._index_shape, *lengths[self._place :])

    def _add(self, item: Any, dim: int) -> int:
        """Returns how many dimensions the item indexes."""
        if item is None:
            self._axes.append(None)
            return 0
        if is_mask(item):
            return self._add_mask(item, dim)
        size = self._sizes[dim]
        if isinstance(item, slice):
            self._axes.append(dim)
            if not item.start is item.stop is item.step is None:
                self._ranges[dim] = _range_of(item, size)
        elif not isinstance(item, Tensor):
            if not -size <= item < size:
                raise IndexRangeError(
                    f"{self._name}: index {item} is out of range for dimension {dim}, of size {size}"
                )
            self._ranges[dim] = _Range(item + size if item < 0 else item, 1)
        else:
            require_integers(self._name, item)
            ids = item.to_dense().to(self._device)
            if ids.dim():
                self._indices.append((dim, ids))
                self._places.append(len(self._axes))
                self._may_repeat = True
            else:
                self._ranges[dim] = _Range(chosen_ids(ids.view(1), size, dim, self._name)[0], 1)
        return 1

    def _add_mask(self, mask: Tensor, dim: int) -> int:
        if any(map(differ, mask.shape, self._sizes[dim:])):
            raise IndexError(
                f"{self._name}: a mask of shape {tuple(mask.shape)} does not fit a tensor of shape "
                f"{self._sizes} from dimension {dim}"
            )
        if isinstance(mask, SparseTensor) and mask.dim():
            where = nonzero(mask, as_tuple=True)
        else:
            where = true_positions(torch.atleast_1d(mask.to_dense())).unbind()
        self._indices += [(d if mask.dim() else None, t.to(self._device)) for d, t in enumerate(where, dim)]
        self._places.append(len(self._axes))
        return mask.dim()

    def _checked(self, ids: Tensor, dim: int | None) -> Tensor:
        ids = ids.expand(self._index_shape).flatten()
        return ids if dim is None else chosen_ids(ids, self._sizes[dim], dim, self._name)

    def _range(self, dim: int) -> _Range:
        return self._ranges.get(dim) or _Range(0, self._sizes[dim])

    @property
    def _index_sizes(self) -> list[int]:
        return [1 if dim is None else self._sizes[dim] for dim, _ in self._indices]

    @functools.cached_property
    def _groups(self) -> Groups:
        ids = [t for _, t in self._indices]
        if surely(
            ids[0].size(0) == 1
        ):  # a tracer would take it for a constant, and ask for the result's size
            offsets = torch.arange(2, device=self._device)
            return Groups(torch.stack(ids), offsets[:1], offsets)
        return group(ids, self._index_sizes)

    def ids_in(self, dim: int, most: int) -> Tensor | None:
        """Sorted and distinct. None if the index leaves that dimension whole, or takes a longer range."""
        if dim in self._ranges and self._ranges[dim].length <= most:
            start, length, step = self._ranges[dim]
            return torch.arange(length, device=self._device).mul(step).add(start)
        found: Tensor | None = next((ids.unique() for d, ids in self._indices if d == dim), None)
        return found

    def contains(self, ids: Sequence[Tensor]) -> Tensor:
        """For each position in the first `dims` dimensions of the tensor."""
        inside = torch.ones_like(ids[0], dtype=torch.bool)
        for dim, (start, length, step) in self._ranges.items():
            offset = ids[dim] - start
            inside = inside & (offset >= 0) & (offset < length * step) & (offset % step == 0)
        if self._indices:
            wanted = [torch.zeros_like(ids[0]) if dim is None else ids[dim] for dim, _ in self._indices]
            distinct = self._groups.distinct
            inside = inside & (locate(wanted, distinct.unbind(), self._index_sizes) < distinct.size(1))
        return inside

    def _index_of(self, entries: Listing) -> Tensor:
        return ravel(entries.ids[self._place : self._place + len(self._index_shape)], self._index_shape)

    def last_of_repeats(self, entries: Listing) -> Listing:
        """Of entries in the region's shape. Where an index repeats a position, its last use counts."""
        if not self._may_repeat:
            return entries
        _, order, offsets = self._groups
        is_last = torch.zeros_like(order, dtype=torch.bool).index_fill(
            0, order[offsets.narrow(0, 1, offsets.size(0) - 1) - 1], True
        )
        return entries.where(is_last[self._index_of(entries)])

    def placed(self, entries: Listing) -> Listing:
        """From the region's shape to the tensor's."""
        along = (*entries.ids[: self._place], *entries.ids[self._place + len(self._index_shape) :])
        offsets = dict(zip(self._axes, along, strict=False))
        ids = {dim: t[self._index_of(entries)] for dim, t in self._indices}
        for dim in set(range(self.dims)) - set(ids):
            start, _, step = self._range(dim)
            ids[dim] = offsets.get(dim, along[0]) * step + start
        return Listing(
            self._sizes[: self.dims], tuple(ids[d] for d in range(self.dims)), entries.values, False
        )
