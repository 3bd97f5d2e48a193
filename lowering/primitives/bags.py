"""Operators on the ids of an embedding lookup: a checked int64 copy, and how often each occurs."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, sorting, streaming, total
from sparse_dispatch.lowering.kernels import features
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.library import define


def _checked_ids(ids: Tensor, rows: int, name: str) -> Tensor:
    if runs_triton(ids.device):
        return asserted_ids(ids, rows, torch.int64, f"{name}: an id")
    return features.checked_ids(ids, rows, name)


def _like(ids: Tensor) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


checked_ids = define(
    "checked_ids(Tensor ids, SymInt rows, str name) -> Tensor", _checked_ids, lambda ids, *_: _like(ids)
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


cost_of(checked_ids)(streaming)


@cost_of(occurrences)
def _occurrences_cost(result: Any, ids: Any) -> Cost:
    return total([streaming(result, ids), sorting(ids.shape[0])])
