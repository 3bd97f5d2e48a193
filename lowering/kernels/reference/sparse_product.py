"""sparse_product in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.indices import offsets_of
from sparse_dispatch.lowering.kernels.reference.take_segments import spell_out


class Factor(NamedTuple):
    row: Axis
    col: Axis
    values: Tensor


def _entries_in_rows(ids: Tensor, row: Axis) -> tuple[Tensor, Tensor]:
    """Each pair of an id and an entry in that row."""
    offsets, order = row.grouping
    owners, positions = spell_out(offsets[ids], offsets.diff()[ids])
    return owners, positions if order is None else order[positions]


def sparse_product(a: Factor, b: Factor) -> tuple[Tensor, Tensor, Tensor]:
    left, right = _entries_in_rows(a.col.ids, b.row)
    columns = max(b.col.size, 1)
    keys, slots = (a.row.ids[left].long() * columns + b.col.ids[right]).unique(return_inverse=True)
    values = a.values.new_zeros(len(keys)).index_add_(0, slots, a.values[left] * b.values[right])
    return offsets_of(keys // columns, a.row.size, torch.int64), keys % columns, values


def sampled_sparse_dot(row: Axis, col: Axis, p: Factor, q: Factor) -> Tensor:
    wanted, right = _entries_in_rows(col.ids, q.row)
    stored, order = (p.row.ids.long() * p.col.size + p.col.ids).sort(stable=True)
    keys = row.ids[wanted].long() * p.col.size + q.col.ids[right]
    starts = torch.searchsorted(stored, keys)
    pairs, left = spell_out(starts, torch.searchsorted(stored, keys, right=True) - starts)
    terms = p.values[order[left]] * q.values[right[pairs]]
    return terms.new_zeros(row.nnz).index_add_(0, wanted[pairs], terms)
