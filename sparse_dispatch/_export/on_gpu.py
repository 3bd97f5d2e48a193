"""The operators on indices, in ATen's terms, for a GPU's package.

Under the backend they stay calls into Python, which keeps their results and sorts with CUB. In a package
Inductor generates them instead, and launches our Triton kernels on what they give.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives import bags, indices, prepare
from sparse_dispatch.lowering.primitives.edge_program import IDS, OFFSETS, WRAPPING_IDS
from sparse_dispatch.lowering.torch_internals import assert_in_graph, check, leaves


def _checked(x: Tensor, form: str, size: Any, nnz: Any, name: str) -> Tensor:
    """What is wrong becomes 0; see Note [The device decides]."""
    x = x.flatten().long()
    check(x.size(0) == (size + 1 if form == OFFSETS else nnz))
    x = torch.where(x < 0, x + size, x) if form == WRAPPING_IDS else x
    is_right = (x >= 0) & (x < (nnz + 1 if form == OFFSETS else size))
    holds = is_right.all()
    if form in (OFFSETS, prepare.SORTED_IDS):
        holds = holds & (x[1:] >= x[:-1]).all()
    if form == OFFSETS:
        holds = holds & (x[0] == 0) & (x[-1] == nnz)
    assert_in_graph(holds, f"a {name} index is out of range, or out of order")
    return x.where(is_right, 0)


def _offsets_of(sorted_ids: Tensor, size: Any) -> Tensor:
    return torch.searchsorted(sorted_ids.long(), torch.arange(size + 1, device=sorted_ids.device))


def _ids_of(offsets: Tensor, nnz: Any) -> Tensor:
    return torch.searchsorted(offsets[1:].long(), torch.arange(nnz, device=offsets.device), right=True)


def _prepare(x: Tensor, form: str, size: Any, nnz: Any, name: str, dtype: torch.dtype, _: bool) -> Tensor:
    x = _checked(x, form, size, nnz, name)
    return (_offsets_of(x, size) if form == prepare.SORTED_IDS else x).to(dtype)


def _group_ids(x: Tensor, form: str, size: Any, nnz: Any, dtype: torch.dtype, scheduled: bool) -> Any:
    if form == OFFSETS:
        return NotImplemented  # it is only the schedule, which is a Triton kernel
    ids, order = x.sort(stable=True)
    offsets = _offsets_of(ids, size).to(dtype)
    schedule = prepare.GROUP_IDS(offsets, OFFSETS, size, nnz, dtype, True) if scheduled else []
    return [offsets, order.to(dtype), *schedule]


def _list_ids(x: Tensor, form: str, size: Any, nnz: Any, dtype: torch.dtype, order: Tensor | None) -> Tensor:
    ids = _ids_of(x, nnz) if form == OFFSETS else x
    return (ids if order is None else ids.index_select(0, order)).to(dtype, copy=True)


def _check_indices(
    arrays: Sequence[Tensor], sizes: Sequence[Any], compressed: int | None, coalesced: bool
) -> Tensor:
    nnz, ids = arrays[1 if compressed == 0 else 0].size(0), []
    for dim, (x, size) in enumerate(zip(arrays, sizes, strict=True)):
        x = _checked(x, OFFSETS if dim == compressed else IDS, size, nnz, "sparse tensor's")
        ids.append(_ids_of(x, nnz) if dim == compressed else x)
    rises = torch.zeros_like(ids[0][1:], dtype=torch.bool)
    for x in ids if compressed == 1 else reversed(ids):
        rises = (x[1:] > x[:-1]) | ((x[1:] == x[:-1]) & rises)
    return rises.all() if coalesced else rises.new_ones(())


def _chosen_ids(x: Tensor, size: Any, dim: int, name: str, from_end: bool = True) -> Tensor:
    return _checked(x, WRAPPING_IDS if from_end else IDS, size, x.numel(), name)


def _only_on_gpu(decompose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: decompose(*args) if runs_triton(leaves(args)[0].device) else NotImplemented


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    prepare.OPERATOR: _prepare,
    prepare.GROUP_IDS: _group_ids,
    prepare.LIST_IDS: _list_ids,
    indices.CHECK: _check_indices,
    indices.CLAIMED_OFFSETS: lambda x, size: _prepare(
        x, prepare.SORTED_IDS, size, x.size(0), "row", torch.int64, False
    ),
    indices.compress_ids: _offsets_of,
    indices.expand_offsets: lambda x, nnz: _ids_of(_checked(x, OFFSETS, x.size(0) - 1, nnz, "row"), nnz),
    indices.chosen_ids: _chosen_ids,
    bags.checked_ids: lambda x, rows, name: _chosen_ids(x, rows, 0, name, False),
}
DECOMPOSITIONS = {operator: _only_on_gpu(decompose) for operator, decompose in _DECOMPOSITIONS.items()}
