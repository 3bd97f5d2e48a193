"""The terms of a batch of lookups, in a few tensors of their own; see Note [Pending gradients]."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._embeddings.gradients import may_skip, own_terms, terms_of
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.features import Place, Results, parse
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.kernels.spans import PaddedTerms, SpanColumns
from sparse_dispatch.lowering.primitives.look_up import results_of

_ROW_MAJOR = torch.contiguous_format
_SIZES, _NNZ = len(Place._fields), Place._fields.index("nnz")


class Deposit(NamedTuple):
    """Terms for the tables in some slots of a token."""

    slots: Sequence[int]  # of the spans
    spans: SpanColumns | None
    others: list[tuple[int, Terms]]  # each with its slot


class _Layout(NamedTuple):
    """All that does not depend on the numbers of ids."""

    places: list[Place]
    special: list[int]  # the features whose terms must be computed
    plain: list[int]  # those whose terms are in the copies as they are
    slots: list[int]  # of the plain ones, as are the next
    matrices: list[Any]  # their starts, strides, rows and widths in the copied gradients
    outputs: list[int]  # whose gradients are copied
    skips: bool


@functools.lru_cache(maxsize=256)
def _layout(
    text: str, slots: tuple[int, ...], sizes: tuple[int, ...], shapes: tuple[Any, ...], is_meta: bool
) -> _Layout:
    """`shapes` are those of the gradients, or None."""
    features, places = parse(text).features, list(map(Place, *[iter(sizes)] * _SIZES))
    special, plain = list[int](), list[int]()
    for number, (feature, place) in enumerate(zip(features, places, strict=True)):
        if slots[number] >= 0 and shapes[place.output] is not None:
            is_special = is_meta or feature.mode == "max" or feature.by_frequency or place.width < 2
            (special if is_special else plain).append(number)
    outputs, matrices = sorted({places[number].output for number in plain}), []
    starts = dict(zip(outputs, accumulate((shapes[n].numel() for n in outputs), initial=0), strict=False))
    for output, row, column, bags, width, _ in map(places.__getitem__, plain):
        stride = shapes[output][1]
        matrices.append((starts[output] + row * stride + column, stride, bags, width))
    skips = any(may_skip(features[number], places[number].bags) for number in plain)
    return _Layout(
        places, special, plain, [slots[n] for n in plain], list(zip(*matrices, strict=True)), outputs, skips
    )


def _copied(layout: _Layout, firsts: list[int], kept: Results) -> SpanColumns:
    entries, scales, grads, kind = kept.entries, kept.scales, [kept.outputs[n] for n in layout.outputs], Terms
    assert entries is not None
    x = (
        torch.cat([g.flatten() for g in grads])
        if len(grads) > 1
        else grads[0].clone(memory_format=_ROW_MAJOR)
    )
    if layout.skips and not runs_triton(x.device):
        stay = (entries[0] != SKIPPED).nonzero().flatten()
        firsts = torch.searchsorted(stay, stay.new_tensor(firsts)).tolist()
        entries, scales = entries.index_select(1, stay), None if scales is None else scales[stay]
    else:
        entries, scales = entries.clone(memory_format=_ROW_MAJOR), None if scales is None else scales.clone()
        kind = PaddedTerms if layout.skips else Terms
    whole, (starts, *shapes) = kind(*entries.unbind(), scales, x), layout.matrices  # type: ignore[call-arg]
    begins, columns = list(map(firsts.__getitem__, layout.plain)), list[Any]()
    for t, skipped in zip(whole, (begins, begins, begins, starts), strict=True):
        address, size = (0, 0) if t is None else (t.data_ptr(), t.itemsize)
        columns.append([address + size * count for count in skipped])
    counts = [firsts[number + 1] - firsts[number] for number in layout.plain]
    return SpanColumns([*columns, *shapes[:2], counts, shapes[2]], whole)


def own_terms_of_batch(
    text: str, slots: Sequence[int], sizes: Sequence[int], grads: Any, saved: Sequence[Tensor]
) -> Deposit:
    """From the arguments of the operator `deposit`."""
    kept, counts, fixed = results_of([*grads, *saved], text), sizes[_NNZ::_SIZES], list(sizes)
    fixed[_NNZ::_SIZES] = [0] * len(counts)
    shapes = tuple([g if g is None else g.shape for g in grads])
    layout = _layout(text, tuple(slots), tuple(fixed), shapes, saved[0].is_meta)
    firsts, others = list(accumulate(counts, initial=0)), []
    for number in layout.special:
        feature, place = parse(text).features[number], layout.places[number]._replace(nnz=counts[number])
        terms = terms_of(feature, number, place, firsts[number], kept, place.within(grads), None)
        ids, sources, weights = (t if t is None else t.clone() for t in terms[:3])
        others.append((slots[number], own_terms(type(terms)(ids, sources, weights, terms.x))))
    return Deposit(layout.slots, _copied(layout, firsts, kept) if layout.plain else None, others)
