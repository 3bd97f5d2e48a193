"""The launcher of csrc/look_up.h."""

import array
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import IndexRangeError
from sparse_dispatch.lowering.ir.updates import SKIPPED
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations, dtype_of, lanes_for
from sparse_dispatch.lowering.kernels.features import (
    FIELDS,
    Feature,
    Place,
    Plan,
    PreparedLookUp,
    Results,
    check,
    fields_of,
)
from sparse_dispatch.lowering.kernels.reference import look_up as reference
from sparse_dispatch.lowering.torch_internals import empty_on_cpu, guard_for

# Fields of a feature. The first four are the addresses of the tensors that a Feature starts with.
_ADDRESSES, _GAP, _NNZ, _FIRST, _OUT = (0, 4, 8, 11), 6, 16, 17, 20


@functools.cache
def _kernel(dtype: torch.dtype) -> Kernel | None:
    acc = accumulation_dtype(dtype)
    config = declarations(Input=dtype, Acc=acc, kLanes=lanes_for(1024, acc))
    return build("look_up", f"{config} static constexpr int64_t kSkipped = {SKIPPED};", 6, returns=True)


def look_up(plan: Plan, tensors: Sequence[Tensor], places: dict[int, Place], results: Results) -> None:
    if (kernel := _kernel(results.outputs[0].dtype)) is None:
        return reference.look_up(plan, tensors, places, results)
    fields = fields_of(plan, tensors, places, results)
    if any(fields[_GAP::FIELDS]):
        ids = {feature.ids for feature in plan.features}
        tensors = [x.contiguous() if i in ids else x for i, x in enumerate(tensors)]
        fields = fields_of(plan, tensors, places, results)
    packed, entries = array.array("q", fields), results.entries
    kept = (0, 0) if entries is None else (at := entries.data_ptr(), at + 8 * entries.size(1))
    count, threads = len(plan.features), torch.get_num_threads()
    if not kernel(packed.buffer_info()[0], *kept, address_of(results.scales), count, threads):
        for feature in plan.features:
            check(feature, tensors)
        raise IndexRangeError("embedding: the indices changed while they were being read")


def _packer(features: Sequence[Feature], fields: list[int], tensors: int) -> Callable[[list[int]], bytes]:
    """It takes the tensors' addresses, then the features' in the outputs, their counts of ids and firsts."""
    count, constants = len(features), list(dict.fromkeys(fields))
    positions = {value: tensors + 3 * count + i for i, value in enumerate(constants)}
    sources = [positions[value] for value in fields]
    for number, feature in enumerate(features):
        given = [(field, at) for field, at in zip(_ADDRESSES, feature[:4], strict=True) if at is not None]
        given += [(field, tensors + i * count + number) for i, field in enumerate((_OUT, _NNZ, _FIRST))]
        for field, at in given:
            sources[number * FIELDS + field] = at
    choose, pack = operator.itemgetter(*sources), struct.Struct(f"{len(fields)}q").pack
    return lambda values: pack(*choose(values + constants))


def prepare_look_up(
    plan: Plan, tensors: Sequence[Tensor], places: dict[int, Place], results: Results
) -> PreparedLookUp | None:
    """See Note [Prepared calls]. Later calls may differ in how many ids the offsets divide."""
    features, dtype, keeps = plan.features, results.outputs[0].dtype, results.entries is not None
    fields, count = fields_of(plan, tensors, places, results), len(plan.features)
    if (kernel := _kernel(dtype)) is None or any(fields[_GAP::FIELDS]) or results.winners:
        return None
    fixed = {at for f in features for at in (f[:4] if f.offsets is None else (f.table, f.offsets))}
    ragged = {at for f in features for at in (f.ids, f.weights) if at is not None} - fixed
    guard, pack = guard_for(*tensors, any_length=ragged), _packer(features, fields, len(tensors))
    layouts, scale_dtype = [(tuple(x.shape), x.stride()) for x in results.outputs], dtype_of(results.scales)
    ids, outputs = [f.ids for f in features], [places[number].output for number in range(count)]
    starts = [
        (n, at - results.outputs[n].data_ptr()) for n, at in zip(outputs, fields[_OUT::FIELDS], strict=True)
    ]
    copied = [(~piece, place) for piece, place in places.items() if piece < 0]

    def call(tensors: Sequence[Tensor]) -> list[Tensor] | None:
        if not guard(*tensors):
            return None
        listed = [empty_on_cpu(shape, strides, dtype) for shape, strides in layouts]
        bases, counts = list(map(Tensor.data_ptr, listed)), [tensors[at].numel() for at in ids]
        *firsts, total = itertools.accumulate(counts, initial=0)
        values = [
            *map(Tensor.data_ptr, tensors),
            *[bases[n] + start for n, start in starts],
            *counts,
            *firsts,
        ]
        packed, at_ids, at_bags, at_scales = array.array("q", pack(values)), 0, 0, 0
        if keeps:
            listed.append(empty_on_cpu((2, total), (total or 1, 1), torch.int64))
            at_bags = (at_ids := listed[-1].data_ptr()) + 8 * total
            if scale_dtype:
                listed.append(empty_on_cpu((total,), (1,), scale_dtype))
                at_scales = listed[-1].data_ptr()
        if not kernel(packed.buffer_info()[0], at_ids, at_bags, at_scales, count, torch.get_num_threads()):
            return None
        for at, place in copied:
            place.within(listed).copy_(tensors[at].detach())
        return listed

    return call
