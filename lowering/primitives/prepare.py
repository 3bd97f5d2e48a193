"""prepare: a graph's index argument as checked indices; see Note [Owned and borrowed indices].

The kernels that take its result check nothing, and share its groupings. It may be memory that is kept between
calls, so Inductor must not reuse it, and only those kernels may read it.

Note [Prepared patterns]
On a GPU, all that a kernel derives from indices is in the graph too, as the results of `group_ids` and
`list_ids`. The kernel's operator gets them as `prepared=[offsets, order, schedule, *ids of each axis]`, with
None for what it does not need. It then is a function of plain arrays, which Inductor can launch by itself,
and which a CUDA graph can hand from forward to backward. For an owned pattern these operators launch nothing
after their first call, and return what the pattern has kept.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, sorting, streaming, total
from sparse_dispatch.lowering.kernels import axis as axes
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.index_checks import as_offsets, checked_axis
from sparse_dispatch.lowering.kernels.ownership import axis_of, is_owned, notes_on, owned_with
from sparse_dispatch.lowering.primitives.edge_program import IDS, OFFSETS, WRAPPING_IDS
from sparse_dispatch.lowering.primitives.library import define

SORTED_IDS = "sorted"  # a form whose result is offsets


def _implementation(
    indices: Tensor, form: str, size: int, nnz: int, name: str, dtype: torch.dtype, may_keep: bool
) -> Tensor:
    flat = indices if indices.dim() == 1 else indices.flatten()
    arguments = flat, size, nnz, form == OFFSETS, name, form == WRAPPING_IDS
    axis = axis_of(*arguments) if may_keep else checked_axis(*arguments, wait=False)
    axis = as_offsets(axis) if form == SORTED_IDS else axis
    checked = axis.stored_as(dtype)
    if may_keep and checked.data_ptr() == indices.data_ptr():  # an operator must not return its operand
        checked = axis.derive("copy", axis, checked.clone)
    return owned_with(axis, checked) if may_keep else checked


def _fake(indices: Tensor, form: str, size: int, nnz: int, name: str, dtype: torch.dtype, _: bool) -> Tensor:
    return indices.new_empty(size + 1 if form == SORTED_IDS else indices.numel(), dtype=dtype)


# Unless it `may_keep`, nothing but its result outlives it, as Inductor's CUDA graphs need.
OPERATOR = define(
    "prepare(Tensor indices, str form, SymInt size, SymInt nnz, str name, ScalarType dtype, bool may_keep)"
    " -> Tensor",
    _implementation,
    _fake,
)


def _axis(prepared: Tensor, form: str, size: int, nnz: int) -> Axis:
    if is_owned(prepared):
        return axis_of(prepared, size, nnz, form == OFFSETS, "node")
    return Axis(prepared, size, nnz, prepared.device, form == OFFSETS)


def grouped(prepared: Tensor, form: str, size: int, nnz: int, dtype: torch.dtype, scheduled: bool) -> Any:
    axis = _axis(prepared, form, size, nnz)
    arrays: list[Any] = [] if form == OFFSETS else list(axis.grouping)
    return [x.to(dtype).detach() for x in (*arrays, *([axis.schedule] if scheduled else []))]


def _group_ids_fake(prepared: Tensor, form: str, size: int, nnz: int, dtype: Any, scheduled: bool) -> Any:
    lengths = [size + 1, nnz] * (form != OFFSETS) + [(size + nnz // axes.PIECE) * axes.RECORD] * scheduled
    return [prepared.new_empty(length, dtype=dtype) for length in lengths]


# The offsets and the order, unless the indices are offsets already, and then the schedule. Only for a GPU.
GROUP_IDS = define(
    "group_ids(Tensor prepared, str form, SymInt size, SymInt nnz, ScalarType dtype, bool scheduled)"
    " -> Tensor[]",
    grouped,
    _group_ids_fake,
)


def _list_ids(
    prepared: Tensor, form: str, size: int, nnz: int, dtype: torch.dtype, order: Tensor | None
) -> Tensor:
    axis = _axis(prepared, form, size, nnz)
    if order is None:
        return axis.ids.to(dtype, copy=form != OFFSETS).detach()
    kept: Any = notes_on(order).setdefault(IDS, weakref.WeakKeyDictionary()) if is_owned(prepared) else {}
    if axis not in kept:
        kept[axis] = axis.ids.index_select(0, order).to(dtype)
    return kept[axis].detach()  # type: ignore[no-any-return]


# The id of each entry, in this order or else as they are stored.
LIST_IDS = define(
    "list_ids(Tensor prepared, str form, SymInt size, SymInt nnz, ScalarType dtype, Tensor? order) -> Tensor",
    _list_ids,
    lambda prepared, form, size, nnz, dtype, order: prepared.new_empty(nnz, dtype=dtype),
)
cost_of(OPERATOR, LIST_IDS)(streaming)


@cost_of(GROUP_IDS)
def _grouping_cost(results: Any, prepared: Any, form: str, size: Any, nnz: Any, *_: Any) -> Cost:
    return total([streaming(results, prepared), *[sorting(nnz)] * (form != OFFSETS)])
