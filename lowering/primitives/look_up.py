"""look_up: the embedding lookups of many tables of one dtype, each written to its place in a joined output.

The operator takes the text of a Plan. Its results are the outputs and, if it `keeps` what backward needs,
the other fields of Results. It knows nothing of autograd; `_embeddings/` does.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.features import (
    ROWS,
    Place,
    Plan,
    PreparedLookUp,
    Results,
    arrange,
    parse,
)
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.select import REFERENCE, kernels_for, runs_cpp
from sparse_dispatch.lowering.primitives.library import define

_MOST_PREPARED = 4096
_prepared: dict[Hashable, PreparedLookUp | None] = {}


@functools.lru_cache(maxsize=1024)
def _summary(text: str) -> tuple[Plan, bool, list[int], set[int]]:
    """Whether a feature is scaled, those of the mode max, and the positions of the tables."""
    plan = parse(text)
    maxima = [number for number, feature in enumerate(plan.features) if feature.mode == "max"]
    return plan, any(f.is_scaled for f in plan.features), maxima, {f.table for f in plan.features}


def _empty(tensors: Sequence[Tensor], text: str, keeps: bool) -> tuple[dict[int, Place], Results]:
    plan, is_scaled, maxima, _ = _summary(text)
    (shapes, places), new = arrange(plan, tensors), tensors[plan.features[0].table].new_empty
    outputs = [new(shape) for shape in shapes]
    if not keeps:
        return places, Results(outputs, None, None, {})
    counts = [place.nnz for place in places.values()]
    total = sum(counts) if set(map(type, counts)) == {int} else torch.sym_sum(counts)
    scales = new(total, dtype=accumulation_dtype(outputs[0].dtype)) if is_scaled else None
    winners = {n: new((places[n].bags, places[n].width), dtype=torch.int64) for n in maxima}
    return places, Results(outputs, new((2, total), dtype=torch.int64), scales, winners)


def _listed(results: Results) -> list[Tensor]:
    outputs, entries, scales, winners = results
    return [*outputs, *(x for x in (entries, scales) if x is not None), *winners.values()]


def results_of(listed: Sequence[Tensor], text: str) -> Results:
    """From the operator's list, if it keeps them."""
    plan, is_scaled, maxima, _ = _summary(text)
    count = len(plan.outputs)
    winners = dict(zip(maxima, listed[count + 1 + is_scaled :], strict=True))
    return Results(listed[:count], listed[count], listed[count + 1] if is_scaled else None, winners)


def _unprepared(tensors: Sequence[Tensor], text: str, keeps: bool, key: Hashable) -> list[Tensor]:
    (plan, _, _, tables), (places, results) = _summary(text), _empty(tensors, text, keeps)
    first, has_whole_rows = results.outputs[0], all(tensors[at].stride(1) == 1 for at in tables)
    if not has_whole_rows:
        tensors = [as_rows(x) if at in tables else x for at, x in enumerate(tensors)]
    kernels = kernels_for(first.device, (first.dtype, first.dtype))
    kernels.look_up(plan, tensors, places, results)
    for piece, place in places.items():
        if piece < 0:
            place.within(results.outputs).copy_(tensors[~piece].detach())
    if kernels is not REFERENCE and runs_cpp(first) and has_whole_rows:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        is_repeated = _prepared.get(key, False) is None
        _prepared[key] = kernels.prepare_look_up(plan, tensors, places, results) if is_repeated else None
    return _listed(results)


def look_up(tensors: Sequence[Tensor], text: str, keeps: bool) -> list[Tensor]:
    """What the operator runs. A call is prepared when it comes for the second time."""
    plan = _summary(text)[0]
    table, ids, offsets = plan.features[0][:3]
    key = text, keeps, tensors[table].shape, tensors[ids if offsets is None else offsets].shape
    prepared = _prepared.get(key)
    listed = prepared(tensors) if prepared and runs_cpp(tensors[table]) else None
    return _unprepared(tensors, text, keeps, key) if listed is None else listed


OPERATOR = define(
    "look_up(Tensor[] tensors, str plan, bool keeps) -> Tensor[]",
    look_up,
    lambda *arguments: _listed(_empty(*arguments)[1]),
)


@cost_of(OPERATOR)
def _cost(result: Any, tensors: Any, text: str, keeps: bool) -> Cost:
    plan, _, _, tables = _summary(text)
    places, flops, gathered, lookups = arrange(plan, tensors)[1], [], [], []
    read = [size_of(tensors[~piece]) for piece in places if piece < 0]
    for number, feature in enumerate(plan.features):
        nnz, width = places[number].nnz, places[number].width
        flops.append(nnz * width * ((feature.mode != ROWS) + (feature.weights is not None)))
        flops.append(places[number].bags * width if feature.mode == "mean" else 0)
        gathered.append(nnz * width * tensors[feature.table].itemsize)
        read.append(size_of([tensors[at] for at in feature[1:4] if at is not None]))
        lookups.append(nnz)
    return Cost(
        sum(flops),
        sum(gathered) + sum(read),
        size_of(result),
        lookups=sum(lookups),
        gathered=sum(gathered),
        footprint=size_of([tensors[at] for at in tables]),
        tables=len(plan.features),
    )
