"""The terms of a batch of lookups, in a few tensors of their own; see Note [Pending gradients]."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._embeddings.gradients import may_skip, own_terms, terms_of
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.features import Place, Plan, Results, parse
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.kernels.spans import PaddedTerms, Span
from sparse_dispatch.lowering.primitives.look_up import results_of

# Some terms of the table in each of these slots.
Deposit = list[tuple[int, Span | Terms]]


def _copied(
    plan: Plan, places: Sequence[Place], firsts: list[int], kept: Results, chosen: list[int]
) -> list[Span]:
    entries, scales, used = kept.entries, kept.scales, sorted({places[number].output for number in chosen})
    assert entries is not None
    grads = [kept.outputs[output] for output in used]
    x = (
        torch.cat([g.flatten() for g in grads])
        if len(grads) > 1
        else grads[0].clone(memory_format=_ROW_MAJOR)
    )
    starts = dict(zip(used, itertools.accumulate((g.numel() for g in grads), initial=0), strict=False))
    skips, kind = any(may_skip(plan.features[number], places[number]) for number in chosen), Terms
    if skips and not runs_triton(x.device):
        stay = (entries[0] != SKIPPED).nonzero().flatten()
        firsts = torch.searchsorted(stay, stay.new_tensor(firsts)).tolist()
        entries, scales = entries.index_select(1, stay), None if scales is None else scales[stay]
    else:
        entries, scales = entries.clone(memory_format=_ROW_MAJOR), None if scales is None else scales.clone()
        kind = PaddedTerms if skips else Terms
    whole, spans = kind(*entries.unbind(), scales, x), []  # type: ignore[call-arg]
    at_ids, at_sources, at_scales, at_x = (0 if t is None else t.data_ptr() for t in whole)
    scale_size, x_size = 0 if scales is None else scales.itemsize, x.itemsize
    strides = {output: g.size(1) for output, g in zip(used, grads, strict=True)}
    for number in chosen:
        (output, row, column, bags, width, _), first = places[number], firsts[number]
        stride, nnz = strides[output], firsts[number + 1] - first
        lists = at_ids + 8 * first, at_sources + 8 * first, at_scales + scale_size * first
        at = at_x + x_size * (starts[output] + row * stride + column)
        spans.append(Span(*lists, at, stride, bags, nnz, width, whole))
    return spans


_ROW_MAJOR = torch.contiguous_format


def own_terms_of_batch(
    rows: Sequence[int],
    text: str,
    slots: Sequence[int],
    sizes: Sequence[int],
    grads: Any,
    saved: Sequence[Tensor],
) -> Deposit:
    """`rows` are those of the table in each slot. The other arguments are those of the operator `deposit`."""
    plan, kept = parse(text), results_of([*grads, *saved], text)
    places = list(map(Place, *[iter(sizes)] * len(Place._fields)))
    firsts = list(itertools.accumulate([place.nnz for place in places], initial=0))
    deposit, plain, is_meta = Deposit(), [], saved[0].is_meta
    for number, (feature, place) in enumerate(zip(plan.features, places, strict=True)):
        if slots[number] < 0 or grads[place.output] is None:
            continue
        if is_meta or feature.mode == "max" or feature.by_frequency or place.width < 2:
            terms = terms_of(feature, number, place, firsts[number], kept, place.within(grads), None)
            ids, sources, weights = (t if t is None else t.clone() for t in terms[:3])
            deposit.append((slots[number], own_terms(type(terms)(ids, sources, weights, terms.x))))
        else:
            plain.append(number)
    if plain:
        deposit += zip(
            [slots[number] for number in plain], _copied(plan, places, firsts, kept, plain), strict=True
        )
    return deposit
