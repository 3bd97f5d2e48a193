"""Operators that check the ids of an embedding lookup. They return int64 copies, for a gradient to keep."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, sorting, streaming, total
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids, checked_offsets, ids_or_error
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.library import define


def _checked_ids(ids: Tensor, rows: int, name: str) -> Tensor:
    if runs_triton(ids.device):
        return asserted_ids(ids, rows, torch.int64, f"{name}: an id")
    problem = f"{name}: id {{}} (at position {{}}) is out of range for a table of {rows} rows".format
    return ids_or_error(ids, rows, torch.int64, problem)


def _like(ids: Tensor) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


checked_ids = define(
    "checked_ids(Tensor ids, SymInt rows, str name) -> Tensor", _checked_ids, lambda ids, *_: _like(ids)
)


def _bag_offsets(offsets: Tensor, nnz: int) -> Tensor:
    closed = torch.cat([offsets.long(), offsets.new_full((1,), nnz, dtype=torch.int64)])
    if offsets.numel() and not runs_triton(offsets.device) and int(offsets[-1]) > nnz:
        raise PatternError(f"embedding_bag: the last offset, {int(offsets[-1])}, is past the {nnz} ids")
    try:
        return checked_offsets(closed, offsets.numel(), nnz, "bag", torch.int64)
    except PatternError as error:
        raise PatternError(f"embedding_bag: {error}") from None


# The start of each bag, and then the number of ids.
bag_offsets = define(
    "bag_offsets(Tensor offsets, SymInt nnz) -> Tensor",
    _bag_offsets,
    lambda offsets, nnz: offsets.new_empty(offsets.size(0) + 1, dtype=torch.int64),
)


def _occurrences(ids: Tensor) -> Tensor:
    if runs_triton(ids.device):
        ids, ordered = ids.contiguous(), ids.sort().values
        return torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
    _, groups, counts = ids.unique(return_inverse=True, return_counts=True)
    result: Tensor = counts[groups]
    return result


# How often each entry's id occurs.
occurrences = define("occurrences(Tensor ids) -> Tensor", _occurrences, _like)


cost_of(checked_ids, bag_offsets)(streaming)


@cost_of(occurrences)
def _occurrences_cost(result: Any, ids: Any) -> Cost:
    return total([streaming(result, ids), sorting(ids.shape[0])])
