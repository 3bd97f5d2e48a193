"""Operators that check index tensors, or convert between their forms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import cost_of, streaming
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.kernels import indices as index_kernels
from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.axis import Axis, strictly_increasing
from sparse_dispatch.lowering.kernels.cpu.is_increasing import is_increasing
from sparse_dispatch.lowering.kernels.index_checks import (
    NO_LONGER_SORTED,
    as_offsets,
    checked_offsets,
    ids_or_error,
)
from sparse_dispatch.lowering.kernels.indices import offsets_of
from sparse_dispatch.lowering.kernels.ownership import axes_of, axis_of, notes_on, owned_with, unobserved
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_cpp, runs_triton
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import (
    assert_in_graph,
    is_readable,
    is_traced,
    new_data_dependent_size,
)

_FALSE_CLAIM = "is_coalesced=True was given for indices that are unsorted or hold duplicates"


def _is_coalesced(axes: list[Axis], compressed: int | None) -> bool:
    return strictly_increasing(axes[::-1] if compressed == 1 else axes)


def _check(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, coalesced: bool
) -> Tensor:
    axes = axes_of(indices, sizes, compressed)
    if coalesced and runs_triton(axes[0].device):
        kernels_on(axes[0].device).assert_increasing(indices, compressed, _FALSE_CLAIM)
    elif coalesced and not _is_coalesced(axes, compressed):
        raise PatternError(_FALSE_CLAIM)
    return indices[0].new_ones((), dtype=torch.bool)


CHECK = define(
    "check_indices(Tensor[] indices, SymInt[] sizes, int? compressed, bool coalesced) -> Tensor",
    _check,
    lambda indices, sizes, compressed, coalesced: indices[0].new_empty((), dtype=torch.bool),
)


def _check_on_gpu(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, coalesced: bool
) -> bool:
    """The host waits only for indices that it has not seen. After that, the device asserts what it found."""
    device, notes = indices[0].device, notes_on(indices[-1])
    claim = *((t.data_ptr(), t.shape) for t in indices), *sizes, compressed, coalesced
    held = notes.get(claim)
    wait = held is None and not streams.is_capturing(device)
    axes = axes_of(indices, sizes, compressed, wait)
    if wait:
        held = notes[claim] = coalesced and _is_coalesced(axes, compressed)
    elif held := coalesced and held is not False:
        kernels_on(device).assert_increasing(indices, compressed, NO_LONGER_SORTED)
    return bool(held)


def check_indices(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, coalesced: bool
) -> bool:
    """Raises if the indices are malformed. Returns whether the claim that they are coalesced holds.

    A graph is traced on that claim, so there a false one raises too.
    """
    if is_traced(indices[0]):
        # The operator raises by itself; the assertion only keeps it from being removed as dead code.
        assert_in_graph(CHECK(indices, sizes, compressed, coalesced), "invalid sparse indices")
        return coalesced
    if indices[0].is_meta:
        return coalesced
    if runs_triton(indices[0].device):
        return _check_on_gpu(indices, sizes, compressed, coalesced)
    axes = axes_of(indices, sizes, compressed)
    return coalesced and _is_coalesced(axes, compressed)


def is_still_coalesced(indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None) -> bool:
    """Of indices that were. They may be changed in place, which only the CPU can tell without a wait."""
    ids, bounds, offsets = indices, sizes, None
    if compressed is not None:
        ids, bounds, offsets = [indices[1 - compressed]], [sizes[1 - compressed]], indices[compressed]
    if not (ids and runs_cpp(ids[0]) and all(map(is_readable, indices)) and ids[0].numel()):
        return True
    return is_increasing(ids, bounds, offsets) or check_indices(indices, sizes, compressed, True)


def _expand_offsets(offsets: Tensor, nnz: int) -> Tensor:
    return index_kernels.expand_offsets(
        checked_offsets(offsets, offsets.numel() - 1, nnz, "row", torch.int64), nnz, torch.int64
    )


# The id of each entry, from offsets.
expand_offsets = define(
    "expand_offsets(Tensor offsets, SymInt nnz) -> Tensor",
    _expand_offsets,
    lambda offsets, nnz: offsets.new_empty(nnz, dtype=torch.int64),
)

# Offsets, from sorted ids.
compress_ids = define(
    "compress_ids(Tensor ids, SymInt size) -> Tensor",
    lambda ids, size: offsets_of(ids, size, torch.int64),
    lambda ids, size: ids.new_empty(size + 1, dtype=torch.int64),
)


def _rows_as_offsets(ids: Tensor, size: int) -> Axis:
    return as_offsets(axis_of(ids, size, ids.numel(), False, "row"))


# The same on a GPU, for ids that are only claimed to be sorted. In a graph, `prepare` takes its place.
CLAIMED_OFFSETS = define(
    "claimed_offsets(Tensor ids, SymInt size) -> Tensor",
    lambda ids, size: _rows_as_offsets(ids.detach(), size).stored_as(torch.int64),
    lambda ids, size: ids.new_empty(size + 1, dtype=torch.int64),
)


def claimed_offsets(ids: Tensor, size: int) -> Tensor:
    if not is_readable(ids):
        return CLAIMED_OFFSETS(ids, size)  # type: ignore[no-any-return]
    return unobserved(lambda: owned_with(_rows_as_offsets(ids, size)), ids.device)


# Where a mask is true: one row for each dimension, one column for each position, sorted.
true_positions = define(
    "true_positions(Tensor mask) -> Tensor",
    lambda mask: mask.nonzero().t().clone(memory_format=torch.contiguous_format),
    lambda mask: mask.new_empty((mask.dim(), new_data_dependent_size(mask)), dtype=torch.int64),
    needs_host=True,
)


def _join_batches(offsets: Tensor, nnz: int) -> Tensor:
    rows = offsets.reshape(math.prod(offsets.shape[:-1]), offsets.size(-1))
    wrong = (rows[:, 0] != 0) | (rows[:, -1] != nnz)
    if runs_triton(offsets.device):
        assert_in_graph(~wrong.any(), f"the offsets of each batch must run from 0 to its {nnz} entries")
    elif wrong.any():
        batch = int(wrong.nonzero()[0])
        raise PatternError(
            f"the offsets of each batch must run from 0 to its {nnz} entries, but those of batch {batch} run "
            f"from {int(rows[batch, 0])} to {int(rows[batch, -1])}"
        )
    starts = torch.arange(len(rows) + 1, device=offsets.device) * nnz
    return torch.cat([(rows[:, :-1] + starts[:-1, None]).flatten(), starts[-1:]])


# The offsets of a batch of matrices with `nnz` entries each, as those of one matrix with all their rows.
join_batches = define(
    "join_batches(Tensor offsets, SymInt nnz) -> Tensor",
    _join_batches,
    lambda offsets, nnz: offsets.new_empty(
        math.prod(offsets.shape[:-1]) * (offsets.size(-1) - 1) + 1, dtype=torch.int64
    ),
)


def _chosen_ids(index: Tensor, size: int, dim: int, name: str, from_end: bool = True) -> Tensor:
    problem = f"{name}: index {{}} is out of range for dimension {dim}, of size {size}".format
    return ids_or_error(index, size, torch.int64, problem, from_end)


# A user's 1-D index, checked, with negative ids counted from the end or else refused.
chosen_ids = define(
    "chosen_ids(Tensor index, SymInt size, int dim, str name, bool from_end=True) -> Tensor",
    _chosen_ids,
    lambda index, *_: index.new_empty(index.shape, dtype=torch.int64),
    needs_host=True,
)


cost_of(CHECK, expand_offsets, compress_ids, CLAIMED_OFFSETS, true_positions, join_batches, chosen_ids)(
    streaming
)
