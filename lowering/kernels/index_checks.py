"""Checked copies of index tensors, and the errors for bad ones.

Note [The device decides]
The host may not wait for a GPU to learn whether indices are good, and a replayed CUDA graph has no host at
all. So there a bad index is copied as 0, and fails a device-side assertion.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES, index_dtype
from sparse_dispatch.lowering.errors import IndexRangeError, PatternError
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.indices import copy_if_valid, offsets_of
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_triton

NO_LONGER_SORTED = (
    "indices known as sorted and distinct no longer are; make the sparse tensor from a copy of them"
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
    problem = f"{what} is out of range"
    if not size and len(ids) and form != "terms":  # no id could stand in for a bad one
        raise IndexRangeError(f"{problem} for a dimension of size 0")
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
    problem = f"{name} offsets must run from 0 to the number of entries, and not decrease"
    copy: Tensor = kernels_on(offsets.device).asserted_copy(offsets, nnz + 1, dtype, problem, "offsets")
    return copy


def as_offsets(ids: Axis) -> Axis:
    """The same axis as offsets. On a GPU, ids that are not sorted fail a device-side assertion."""

    def compute() -> Axis:
        if runs_triton(ids.device):
            kernels_on(ids.device).assert_increasing([ids.ids], None, NO_LONGER_SORTED, strictly=False)
        elif not ids.in_order:
            raise PatternError(NO_LONGER_SORTED)
        axis = Axis(offsets_of(ids.ids, ids.size, index_dtype(ids.nnz)), ids.size, ids.nnz, ids.device, True)
        axis.ids = ids.ids
        return axis

    return ids.derive("compressed", ids, compute)


def checked_axis(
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
    elif wait or not runs_triton(indices.device):
        problem = f"{name} index {{}} (entry {{}}) is out of range for a dimension of size {size}".format
        copy = ids_or_error(indices, size, index_dtype(size), problem, from_end)
    else:
        form = "from_end" if from_end else "ids"
        copy = asserted_ids(indices, size, index_dtype(size), f"a {name} index", form)
    return Axis(copy, size, nnz, indices.device, compressed)
