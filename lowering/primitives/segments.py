"""Operators that copy or repeat the entries of a pattern, with no sort. None is differentiable."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of, streaming
from sparse_dispatch.lowering.errors import OperandError, PatternError
from sparse_dispatch.lowering.kernels.index_checks import checked_offsets, ids_or_error
from sparse_dispatch.lowering.kernels.indices import segment_extents
from sparse_dispatch.lowering.kernels.select import kernels_on
from sparse_dispatch.lowering.limits import fits, require_room
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import new_data_dependent_size


def segments_if_valid(offsets: Tensor, segments: Tensor, arrays: Sequence[Tensor]) -> list[Tensor] | None:
    nnz, device = arrays[0].size(0), offsets.device
    if (extents := segment_extents(offsets, segments, nnz)) is None:
        return None
    starts, taken = extents
    length = int(taken[-1])
    if not fits(size := length * sum([x.nbytes for x in arrays]) // max(nnz, 1), device):
        require_room("index", f"the {length:,} chosen entries", size, device)
    outputs = [x.new_empty((length, *x.shape[1:])) for x in arrays]
    for x, output in zip(arrays, outputs, strict=True):
        if output.numel():
            kernels_on(device).take_segments(starts, taken, x, output)
    return [taken, *outputs]


def _take_segments(
    offsets: Tensor, segments: Tensor, arrays: Sequence[Tensor], total: int | None
) -> list[Tensor]:
    count, nnz, device = offsets.numel() - 1, arrays[0].size(0), offsets.device
    if segments.device != device or any(x.size(0) != nnz or x.device != device for x in arrays):
        raise OperandError("take_segments: the arrays differ in length or device")
    if (found := segments_if_valid(offsets, segments, arrays)) is None:
        problem = f"take_segments: there is no segment {{}} among {count}".format
        ids_or_error(segments, count, torch.int64, problem)
        checked_offsets(offsets, count, nnz, "row", torch.int64, wait=True)
        raise PatternError("take_segments: the indices changed while they were being read")
    return found


def _take_segments_fake(
    offsets: Tensor, segments: Tensor, arrays: Sequence[Tensor], total: int | None
) -> list[Tensor]:
    length = new_data_dependent_size(segments, arrays[0]) if total is None else total
    taken = offsets.new_empty(segments.size(0) + 1, dtype=torch.int64)
    return [taken, *(x.new_empty((length, *x.shape[1:])) for x in arrays)]


# The offsets of the chosen segments, then their part of each array. `total` is that part's length, if known.
take_segments = define(
    "take_segments(Tensor offsets, Tensor segments, Tensor[] arrays, SymInt? total) -> Tensor[]",
    _take_segments,
    _take_segments_fake,
    needs_host=True,
)


def _new_matrix(
    like: Tensor, sources: Sequence[Tensor | None], steps: object, sizes: object, total: int
) -> Tensor:
    return like.new_empty((len(sources), total))


def _repeat_indices(
    like: Tensor, sources: Sequence[Tensor | None], steps: Sequence[int], sizes: Sequence[int], total: int
) -> Tensor:
    output = _new_matrix(like, sources, steps, sizes, total)
    if not output.numel():
        return output
    if min(*steps, *sizes) < 1 or any(
        t is not None and t.shape != (n,) for t, n in zip(sources, sizes, strict=True)
    ):
        raise OperandError(f"repeat_indices: the steps {steps} and sizes {sizes} do not fit the sources")
    sources = [t if t is None else t.to(output).contiguous() for t in sources]
    kernels_on(output.device).repeat_indices(sources, steps, sizes, output)
    return output


# out[d, p] = sources[d][p // steps[d] % sizes[d]], where None stands for 0, 1, 2, ...
repeat_indices = define(
    "repeat_indices(Tensor like, Tensor?[] sources, SymInt[] steps, SymInt[] sizes, SymInt total) -> Tensor",
    _repeat_indices,
    _new_matrix,
)


cost_of(repeat_indices)(lambda result, like, *rest: streaming(result, *rest))


@cost_of(take_segments)
def _take_segments_cost(results: Any, offsets: Any, segments: Any, *_: Any) -> Cost:
    count = segments.shape[0]
    return Cost(
        0, size_of(segments, results[1:]) + 2 * count * offsets.itemsize, size_of(results), lookups=count
    )
