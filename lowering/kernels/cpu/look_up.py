"""The launcher of csrc/look_up.h."""

import array
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import IndexRangeError
from sparse_dispatch.lowering.ir.updates import SKIPPED
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import address_of, declarations, lanes_for
from sparse_dispatch.lowering.kernels.features import FIELDS, Place, Plan, Results, check, fields_of
from sparse_dispatch.lowering.kernels.reference import look_up as reference

_GAP = 6  # the field `id_gap`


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
