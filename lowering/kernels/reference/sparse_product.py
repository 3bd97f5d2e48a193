"""sparse_product in plain torch."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.indices import offsets_of
from sparse_dispatch.lowering.kernels.reference.ranks import SortedRows
from sparse_dispatch.lowering.kernels.reference.take_segments import spell_out

_TERMS_AT_ONCE = 1 << 22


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


def _rows_of(a: Factor, first: int, end: int) -> Factor:
    offsets, order = a.row.grouping
    entries = torch.arange(int(offsets[first]), int(offsets[end]), device=offsets.device)
    entries, nnz = entries if order is None else order[entries], len(entries)
    row = Axis(offsets[first : end + 1] - offsets[first], end - first, nnz, offsets.device, True)
    return Factor(row, Axis(a.col.ids[entries], a.col.size, nnz, offsets.device), a.values[entries])


def product_topk(
    a: Factor, b: Factor, k: int, largest: bool, multiply: Callable[..., Any] = sparse_product
) -> tuple[Tensor, Tensor]:
    """A few rows of the product at a time."""
    terms = torch.zeros(a.row.size, dtype=torch.int64, device=a.values.device)
    terms.index_add_(0, a.row.ids, b.row.grouping.offsets.diff()[a.col.ids].long())
    counts = ((terms + k).cumsum(0) // _TERMS_AT_ONCE).unique_consecutive(return_counts=True)[1].tolist()
    best, columns = a.values.new_empty(a.row.size, k), terms.new_empty(a.row.size, k)
    ranks = torch.arange(k, device=terms.device)[None]
    for first, end in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        offsets, col, values = multiply(_rows_of(a, first, end), b)
        row, rows = torch.repeat_interleave(offsets.diff()), torch.arange(end - first, device=terms.device)
        columns[first:end] = SortedRows(row, col, values, (len(rows), b.col.size), largest).columns_at(ranks)
        keys, wanted = F.pad(row * b.col.size + col, (0, 1), value=-1), rows[:, None] * b.col.size
        places = torch.searchsorted(keys[:-1], wanted := wanted + columns[first:end])
        best[first:end] = F.pad(values, (0, 1))[places].masked_fill(keys[places] != wanted, 0)
    return best, columns
