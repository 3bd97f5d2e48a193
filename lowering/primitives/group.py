"""group and locate: which entries share a position, within one list of coordinates or between two."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import axes_of, strictly_increasing
from sparse_dispatch.lowering.kernels.indices import sort_keys
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import new_data_dependent_size


def _ranks(keys: Tensor) -> tuple[Tensor, int]:
    distinct, ranks = keys.unique(return_inverse=True)
    return ranks, distinct.numel()


def _linear_keys(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, int]:
    """One integer for each entry that sorts as its coordinates do, and a bound on them."""
    keys, bound = coordinates[0], sizes[0]
    for ids, size in zip(coordinates[1:], sizes[1:], strict=True):
        if bound * size >= 2**63:
            (keys, bound), (ids, size) = _ranks(keys), _ranks(ids)
        keys, bound = torch.add(ids, keys.long(), alpha=size), bound * size
    return keys, bound


def _group(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    axes = axes_of(coordinates, sizes, None)
    nnz, device = axes[0].nnz, axes[0].device
    if axes[0].in_order and strictly_increasing(axes):
        order, offsets = torch.arange(nnz, device=device), torch.arange(nnz + 1, device=device)
        return torch.stack([axis.ids for axis in axes]).long(), order, offsets
    keys, order = sort_keys(*_linear_keys([axis.ids for axis in axes], sizes))
    starts = torch.ones(nnz + 1, dtype=torch.bool, device=device)
    torch.ne(keys[1:], keys[:-1], out=starts[1:-1])
    offsets = starts.nonzero().flatten()
    first = order[offsets[:-1]]
    return torch.stack([axis.ids[first] for axis in axes]).long(), order.long(), offsets


def _group_fake(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, ...]:
    ids, count = coordinates[0], new_data_dependent_size()
    shapes = ((len(sizes), count), ids.shape, (count + 1,))
    return tuple(ids.new_empty(shape, dtype=torch.int64) for shape in shapes)


_GROUP = define(
    "group(Tensor[] coordinates, SymInt[] sizes) -> (Tensor, Tensor, Tensor)", _group, _group_fake
)


class Groups(NamedTuple):
    """Column i of `distinct` is the position of the entries order[offsets[i] : offsets[i + 1]]."""

    distinct: Tensor
    order: Tensor
    offsets: Tensor


def group(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Groups:
    """The distinct positions in sorted order. Entries at one position keep their order."""
    return Groups(*_GROUP(coordinates, sizes))


def _locate(wanted: Sequence[Tensor], stored: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    pairs = zip(axes_of(wanted, sizes, None), axes_of(stored, sizes, None), strict=True)
    keys, _ = _linear_keys([torch.cat([a.ids, b.ids]) for a, b in pairs], sizes)
    count = stored[0].numel()
    wanted_keys, stored_keys = keys.split([wanted[0].numel(), count])
    found = torch.searchsorted(stored_keys, wanted_keys)
    padded = torch.cat([stored_keys, stored_keys.new_full((1,), -1)])
    return found.masked_fill_(padded[found] != wanted_keys, count)


# For each wanted position, its place among the sorted, distinct stored ones; their count if it is absent.
locate = define(
    "locate(Tensor[] wanted, Tensor[] stored, SymInt[] sizes) -> Tensor",
    _locate,
    lambda wanted, stored, sizes: wanted[0].new_empty(wanted[0].shape, dtype=torch.int64),
)
