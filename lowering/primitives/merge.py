"""coalesce, transpose_compressed and add_compressed, which move a vector of values with its indices.

Each is linear: result[places[k]] += values[k]. So it lists the places if asked, and its derivative is a
gather. Its results are the index arrays, the values, and the places or an empty tensor. Where the CPU's
kernel does not serve, it is `group` or a grouping, and then `segment_reduce`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, sorting, streaming, total
from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.cpu.add_compressed import add_compressed as add_on_cpu
from sparse_dispatch.lowering.kernels.cpu.group_entries import group_entries
from sparse_dispatch.lowering.kernels.cpu.transpose_compressed import transpose_compressed as transpose_on_cpu
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.primitives.group import group
from sparse_dispatch.lowering.primitives.indices import compress_ids, expand_offsets
from sparse_dispatch.lowering.primitives.library import define, needs_autograd, quickest
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import (
    Function,
    forward_ad_is_active,
    functorch_is_active,
    new_data_dependent_size,
    surely,
)

Merged = tuple[Sequence[Tensor], Tensor]  # the index arrays and the values


def can_merge(*values: Tensor) -> bool:
    """Places are 32 bits wide, and these operators have only the derivative that backward takes."""
    are_vectors = all(x.dim() == 1 and x.dtype == values[0].dtype in FLOATS for x in values)
    is_huge = surely(sum(x.size(0) for x in values) >= 2**31)
    return are_vectors and not (is_huge or functorch_is_active() or forward_ad_is_active())


def _new_places(like: Tensor, count: int, wanted: bool) -> Tensor:
    return like.new_empty(count if wanted else 0, dtype=torch.int32)


def _require_one_each(name: str, ids: Tensor, values: Tensor) -> None:
    if values.shape != ids.shape or values.device != ids.device:
        raise OperandError(
            f"{name}: {tuple(ids.shape)} indices on {ids.device} cannot take values of shape "
            f"{tuple(values.shape)} on {values.device}"
        )


def _coalesce(
    coordinates: Sequence[Tensor],
    sizes: Sequence[int],
    values: Tensor,
    compressed_as: torch.dtype | None,
    last_is_sorted: bool,
    lists_places: bool,
) -> list[Tensor]:
    _require_one_each("coalesce", coordinates[0], values)
    places = _new_places(values, len(values), lists_places)
    arguments = coordinates, sizes, values, compressed_as, last_is_sorted, places if lists_places else None
    if runs_cpp(values) and (found := group_entries(*arguments)):
        return [*found.indices, found.sums, places]  # type: ignore[list-item]
    distinct, order, offsets = groups = group(coordinates, sizes)
    sums = segment_reduce(Entries(offsets, order, "csr"), None, values.detach(), distinct.size(1))
    indices = [distinct]
    if compressed_as:
        indices = [t.to(compressed_as, copy=True) for t in (compress_ids(distinct[0], sizes[0]), distinct[1])]
    return [*indices, sums, places.copy_(groups.of_each_entry()) if lists_places else places]


def _coalesce_fake(
    coordinates: Any, sizes: Any, values: Tensor, compressed_as: Any, last_is_sorted: bool, lists_places: bool
) -> list[Tensor]:
    count = new_data_dependent_size(values)
    shapes = [(sizes[0] + 1,), (count,)] if compressed_as else [(len(sizes), count)]
    indices = [values.new_empty(shape, dtype=compressed_as or torch.int64) for shape in shapes]
    return [*indices, values.new_empty(count), _new_places(values, values.size(0), lists_places)]


def _transpose(
    offsets: Tensor, ids: Tensor, values: Tensor, columns: int, index: torch.dtype, lists_places: bool
) -> list[Tensor]:
    _require_one_each("transpose_compressed", ids, values)
    places = _new_places(values, len(values), lists_places)
    arguments = offsets, ids, values, columns, index, places if lists_places else None
    if runs_cpp(values) and (found := transpose_on_cpu(*arguments)):
        return [*found, places]
    row, col = Entries(offsets, ids, "csr").axes(len(offsets) - 1, columns, values.device)
    in_place = torch.arange(len(values), dtype=torch.int32, device=values.device)
    order = in_place if col.grouping.order is None else col.grouping.order
    indices = [t.to(index, copy=True) for t in (col.grouping.offsets, row.ids.index_select(0, order))]
    return [
        *indices,
        values.index_select(0, order),
        places.index_put_((order,), in_place) if lists_places else places,
    ]


def _transpose_fake(
    offsets: Tensor, ids: Tensor, values: Tensor, columns: int, index: torch.dtype, lists_places: bool
) -> list[Tensor]:
    indices = [ids.new_empty(n, dtype=index) for n in (columns + 1, values.size(0))]
    return [*indices, values.new_empty(values.shape), _new_places(values, values.size(0), lists_places)]


def _add(
    indices: Sequence[Tensor],
    a: Tensor,
    b: Tensor,
    alpha: float,
    columns: int,
    index: torch.dtype,
    lists_places: bool,
) -> list[Tensor]:
    left, right = (*indices[:2], a), (*indices[2:], b)
    for _, ids, values in (left, right):
        _require_one_each("add_compressed", ids, values)
    places = _new_places(a, len(a) + len(b), lists_places)
    if runs_cpp(a) and (found := add_on_cpu(left, right, alpha, index, places if lists_places else None)):
        return [*found, places]
    rows = torch.cat([expand_offsets(offsets, len(ids)) for offsets, ids, _ in (left, right)])
    coordinates, acc = [rows, torch.cat([left[1], right[1]])], accumulation_dtype(a.dtype)
    terms, sizes = torch.cat([a.to(acc), b.to(acc) * alpha]), [len(left[0]) - 1, columns]
    offsets, ids, sums, places = _coalesce(coordinates, sizes, terms, index, False, lists_places)
    return [offsets, ids, sums.to(a.dtype), places]


def _add_fake(
    indices: Any, a: Tensor, b: Tensor, alpha: float, columns: int, index: torch.dtype, lists_places: bool
) -> list[Tensor]:
    terms = a.new_empty(a.size(0) + b.size(0))
    return _coalesce_fake((), [indices[0].size(0) - 1], terms, index, False, lists_places)


_COALESCE = define(
    "coalesce(Tensor[] coordinates, SymInt[] sizes, Tensor values, ScalarType? compressed_as, "
    "bool last_is_sorted, bool lists_places) -> Tensor[]",
    _coalesce,
    _coalesce_fake,
    needs_host=True,
)
_RESULT = "SymInt columns, ScalarType index, bool lists_places) -> Tensor[]"
_TRANSPOSE = define(
    f"transpose_compressed(Tensor offsets, Tensor ids, Tensor values, {_RESULT}", _transpose, _transpose_fake
)
_ADD = define(
    f"add_compressed(Tensor[] indices, Tensor a, Tensor b, float alpha, {_RESULT}",
    _add,
    _add_fake,
    needs_host=True,
)


class _Merge(Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[..., list[Tensor]], alpha: float, *values: Tensor
    ) -> tuple[Tensor, ...]:
        *indices, merged, places = run(*values, True)
        ctx.alpha, ctx.first_count = alpha, values[0].size(0)
        ctx.save_for_backward(places)
        ctx.mark_non_differentiable(*indices)
        ctx.set_materialize_grads(False)
        return merged, *indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        (places,), operands = ctx.saved_tensors, len(ctx.needs_input_grad) - 2
        if grad is None:
            return (None,) * (2 + operands)
        if needs_autograd(grad):  # whose own derivative is then summed in float32, and in a fixed order
            each = segment_reduce(Entries(None, places), None, grad, places.size(0))
        else:
            each = grad.index_select(0, places)
        if operands == 1:
            return None, None, each
        first, second = each.split([ctx.first_count, places.size(0) - ctx.first_count])
        return None, None, first, second if ctx.alpha == 1 else second * ctx.alpha


def _merged(run: Callable[..., list[Tensor]], *values: Tensor, alpha: float = 1) -> Merged:
    if needs_autograd(*values):
        merged, *indices = _Merge.apply(run, alpha, *values)
    else:
        *indices, merged, _ = run(*values, False)
    return indices, merged


def _narrow_if(are_narrow: Sequence[Tensor], *counts: int) -> torch.dtype:
    fits = all(t.dtype == torch.int32 for t in are_narrow) and not any(surely(n >= 2**31) for n in counts)
    return torch.int32 if are_narrow and fits else torch.int64


def coalesce(
    coordinates: Sequence[Tensor],
    sizes: Sequence[int],
    values: Tensor,
    compress: bool,
    like: Sequence[Tensor] = (),
    last_is_sorted: bool = False,
) -> Merged:
    """A matrix of distinct positions in order, or offsets and ids, which are int32 if those `like` are.

    `last_is_sorted` promises that entries which agree in all other coordinates are in order.
    """
    options = _narrow_if(like, *sizes) if compress else None, last_is_sorted

    def run(values: Tensor, lists_places: bool) -> Any:
        return quickest(_COALESCE, *coordinates, values)(coordinates, sizes, values, *options, lists_places)

    return _merged(run, values)


def transpose_compressed(offsets: Tensor, ids: Tensor, values: Tensor, columns: int) -> Merged:
    """The same matrix, compressed along its other dimension. Entries at one position keep their order."""
    index = _narrow_if([ids], offsets.size(0))

    def run(values: Tensor, lists_places: bool) -> Any:
        return quickest(_TRANSPOSE, offsets, ids, values)(offsets, ids, values, columns, index, lists_places)

    return _merged(run, values)


def add_compressed(indices: Sequence[Tensor], a: Tensor, b: Tensor, alpha: float, columns: int) -> Merged:
    """a + alpha * b, given the offsets and ids of each. Both are coalesced."""
    index = _narrow_if(indices[1::2])

    def run(a: Tensor, b: Tensor, lists_places: bool) -> Any:
        return quickest(_ADD, *indices, a, b)(indices, a, b, float(alpha), columns, index, lists_places)

    return _merged(run, a, b, alpha=alpha)


@cost_of(_COALESCE)
def _coalesce_cost(results: Any, coordinates: Any, sizes: Any, values: Any, *_: Any) -> Cost:
    count = values.shape[0]
    return total([streaming(results, coordinates, values)._replace(flops=count), sorting(count)])


@cost_of(_TRANSPOSE)
def _transpose_cost(results: Any, offsets: Any, ids: Any, values: Any, *_: Any) -> Cost:
    """It counts the ids, and then moves each entry."""
    return streaming(results, offsets, ids, ids, values)._replace(lookups=2 * values.shape[0])


@cost_of(_ADD)
def _add_cost(results: Any, indices: Any, a: Any, b: Any, *_: Any) -> Cost:
    return streaming(results, indices, indices, a, b)._replace(flops=2 * math.prod(b.shape))
