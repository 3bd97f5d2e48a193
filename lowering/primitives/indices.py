"""Operators that check index tensors, or convert between their forms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis, axes_of, axis_of, offsets_of, strictly_increasing
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import assert_in_graph, is_traced, new_data_dependent_size


def _is_coalesced(axes: list[Axis], compressed: int | None) -> bool:
    return strictly_increasing(axes[::-1] if compressed == 1 else axes)


def _check(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, coalesced: bool
) -> Tensor:
    axes = axes_of(indices, sizes, compressed)
    if coalesced and not _is_coalesced(axes, compressed):
        raise PatternError("is_coalesced=True was given for indices that are unsorted or hold duplicates")
    return indices[0].new_ones((), dtype=torch.bool)


_CHECK = define(
    "check_indices(Tensor[] indices, SymInt[] sizes, int? compressed, bool coalesced) -> Tensor",
    _check,
    lambda indices, sizes, compressed, coalesced: indices[0].new_empty((), dtype=torch.bool),
)


def check_indices(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, coalesced: bool
) -> bool:
    """Raises if the indices are malformed. Returns whether the claim that they are coalesced holds.

    A graph is traced on that claim, so there a false one raises too.
    """
    if is_traced(indices[0]):
        # The operator raises by itself; the assertion only keeps it from being removed as dead code.
        assert_in_graph(_CHECK(indices, sizes, compressed, coalesced), "invalid sparse indices")
        return coalesced
    if indices[0].is_meta:
        return coalesced
    axes = axes_of(indices, sizes, compressed)
    return coalesced and _is_coalesced(axes, compressed)


# The id of each entry, from offsets.
expand_offsets = define(
    "expand_offsets(Tensor offsets, SymInt nnz) -> Tensor",
    lambda offsets, nnz: axis_of(offsets, offsets.numel() - 1, nnz, True, "row").ids.to(
        torch.int64, copy=True
    ),
    lambda offsets, nnz: offsets.new_empty(nnz, dtype=torch.int64),
)

# Offsets, from sorted ids.
compress_ids = define(
    "compress_ids(Tensor ids, SymInt size) -> Tensor",
    lambda ids, size: offsets_of(ids, size, torch.int64),
    lambda ids, size: ids.new_empty(size + 1, dtype=torch.int64),
)

# Where a mask is true: one row for each dimension, one column for each position, sorted.
true_positions = define(
    "true_positions(Tensor mask) -> Tensor",
    lambda mask: mask.nonzero().t().clone(memory_format=torch.contiguous_format),
    lambda mask: mask.new_empty((mask.dim(), new_data_dependent_size()), dtype=torch.int64),
)
