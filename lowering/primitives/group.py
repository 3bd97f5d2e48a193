"""group, locate and match: which entries share a position, within one list of coordinates or between two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, sorting, streaming, total
from sparse_dispatch.lowering.kernels.axis import strictly_increasing
from sparse_dispatch.lowering.kernels.cpu.group_entries import group_entries
from sparse_dispatch.lowering.kernels.indices import find_runs, sort_keys
from sparse_dispatch.lowering.kernels.ownership import axes_of
from sparse_dispatch.lowering.kernels.reference.take_segments import spell_out
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.indices import expand_offsets
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import new_data_dependent_size

_CACHED_KEYS = 1 << 15


def _ranks(keys: Tensor) -> tuple[Tensor, int]:
    """Small keys in the same order, and a bound on them."""
    return torch.searchsorted(keys.sort().values, keys.contiguous()), len(keys)


def _linear_keys(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, int]:
    """One integer for each entry that sorts as its coordinates do, and a bound on them."""
    keys, bound = coordinates[0], sizes[0]
    for ids, size in zip(coordinates[1:], sizes[1:], strict=True):
        if bound * size >= 2**63:
            (keys, bound), (ids, size) = _ranks(keys), _ranks(ids)
        keys, bound = torch.add(ids, keys.long(), alpha=size), bound * size
    return keys, bound


def _group(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    if (on_cpu := runs_cpp(coordinates[0])) and (found := group_entries(coordinates, sizes)):
        return found.indices[0], found.order, found.offsets  # type: ignore[return-value]
    axes = axes_of(coordinates, sizes, None)
    nnz, device = axes[0].nnz, axes[0].device
    if on_cpu and axes[0].in_order and strictly_increasing(axes):
        order, offsets = torch.arange(nnz, device=device), torch.arange(nnz + 1, device=device)
        return torch.stack([axis.ids for axis in axes]).long(), order, offsets
    keys, order = sort_keys(*_linear_keys([axis.ids for axis in axes], sizes))
    padded, runs = find_runs(keys)
    offsets = padded[: int(runs) + 1].to(torch.int64, copy=True)
    first = order[offsets[:-1]]
    return torch.stack([axis.ids[first] for axis in axes]).long(), order.long(), offsets


def _group_fake(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, ...]:
    ids, count = coordinates[0], new_data_dependent_size(coordinates[0])
    shapes = ((len(sizes), count), ids.shape, (count + 1,))
    return tuple(ids.new_empty(shape, dtype=torch.int64) for shape in shapes)


_GROUP = define(
    "group(Tensor[] coordinates, SymInt[] sizes) -> (Tensor, Tensor, Tensor)",
    _group,
    _group_fake,
    needs_host=True,
)


class Groups(NamedTuple):
    """Column i of `distinct` is the position of the entries order[offsets[i] : offsets[i + 1]]."""

    distinct: Tensor
    order: Tensor
    offsets: Tensor

    def of_each_entry(self) -> Tensor:
        in_order = expand_offsets(self.offsets, self.order.size(0))
        return torch.empty_like(self.order).scatter(0, self.order, in_order)


def group(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Groups:
    """The distinct positions in sorted order. Entries at one position keep their order."""
    return Groups(*_GROUP(coordinates, sizes))


def _common_keys(
    left: Sequence[Tensor], right: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[Tensor, Tensor, int]:
    pairs = zip(axes_of(left, sizes, None), axes_of(right, sizes, None), strict=True)
    keys, bound = _linear_keys([torch.cat([a.ids, b.ids]) for a, b in pairs], sizes)
    return keys[: len(left[0])], keys[len(left[0]) :], bound


def _locate(wanted: Sequence[Tensor], stored: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    wanted_keys, stored_keys, bound = _common_keys(wanted, stored, sizes)
    count = len(stored_keys)
    if runs_cpp(wanted_keys) and count > _CACHED_KEYS < len(
        wanted_keys
    ):  # in order, searches share their way
        ordered, order = sort_keys(wanted_keys, bound)
        found = torch.empty_like(order, dtype=torch.int64).index_put_(
            (order,), torch.searchsorted(stored_keys, ordered)
        )
    else:
        found = torch.searchsorted(stored_keys, wanted_keys)
    padded = torch.cat([stored_keys, stored_keys.new_full((1,), -1)])
    return found.masked_fill_(padded[found] != wanted_keys, count)


# For each wanted position, its place among the sorted, distinct stored ones; their count if it is absent.
locate = define(
    "locate(Tensor[] wanted, Tensor[] stored, SymInt[] sizes) -> Tensor",
    _locate,
    lambda wanted, stored, sizes: wanted[0].new_empty(wanted[0].shape, dtype=torch.int64),
)


def _match(left: Sequence[Tensor], right: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    wanted, stored, bound = _common_keys(left, right, sizes)
    order = None
    if (stored[1:] < stored[:-1]).any():
        stored, order = sort_keys(stored, bound)
    starts = torch.searchsorted(stored, wanted)
    lengths = torch.searchsorted(stored, wanted, right=True) - starts
    pairs = int(lengths.sum())
    require_room("matching two patterns", f"the {pairs:,} pairs of entries", 16 * pairs, starts.device)
    owners, positions = spell_out(starts, lengths)
    return owners, positions if order is None else order[positions].long()


def _match_fake(
    left: Sequence[Tensor], right: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[Tensor, Tensor]:
    owners = left[0].new_empty(new_data_dependent_size(left[0], right[0]), dtype=torch.int64)
    return owners, torch.empty_like(owners)


# Every pair of a left and a right entry at one position, sorted by the left entry and then by the right.
match = define(
    "match(Tensor[] left, Tensor[] right, SymInt[] sizes) -> (Tensor, Tensor)",
    _match,
    _match_fake,
    needs_host=True,
)


@cost_of(_GROUP)
def _group_cost(results: Any, coordinates: Any, sizes: Any) -> Cost:
    return total([streaming(results, coordinates), sorting(coordinates[0].shape[0])])


@cost_of(locate)
def _locate_cost(result: Any, wanted: Any, stored: Any, sizes: Any) -> Cost:
    """A search counts as one lookup."""
    return streaming(result, wanted, stored)._replace(lookups=wanted[0].shape[0])


@cost_of(match)
def _match_cost(results: Any, left: Any, right: Any, sizes: Any) -> Cost:
    searches = streaming(results, left, right)._replace(lookups=2 * left[0].shape[0])
    return total([searches, sorting(right[0].shape[0])])
