"""The launcher of csrc/group_entries.h. It checks indices as it reads them, so it needs no Axis."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import INDICES, accumulation_dtype
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import TASKS_PER_THREAD, address_of, declarations, dtype_of

_MOST_BUCKET_BITS, _BITS_IN_A_BUCKET = 11, 11


class Grouped(NamedTuple):
    indices: list[Tensor]  # one matrix, or offsets and ids
    sums: Tensor | None
    order: Tensor | None
    offsets: Tensor | None


@functools.cache
def _kernel(dims: int, ids: torch.dtype, value: torch.dtype | None, out: torch.dtype | None) -> Kernel | None:
    types = {"Id": ids, "Distinct": out or torch.int64, "Value": value}
    acc = value and accumulation_dtype(value)
    config = declarations(**types, Acc=acc, kDims=dims, kCompressed=out is not None)
    return build("group_entries", config, fields=5 * dims + 17, returns=True)


def group_entries(
    coordinates: Sequence[Tensor],
    sizes: Sequence[int],
    values: Tensor | None = None,
    compressed_as: torch.dtype | None = None,
    last_is_sorted: bool = False,
    places: Tensor | None = None,
) -> Grouped | None:
    """Sums `values` if given, and otherwise lists each group. None if it cannot, or an index is bad.

    `last_is_sorted` promises that entries which agree in all other coordinates are in order. With `values`,
    `places` takes the group of each entry.
    """
    ids, count = coordinates[0], coordinates[0].numel()
    bits, entry_bits = [max(size - 1, 0).bit_length() for size in sizes], count.bit_length()
    sorted_bits = bits[-1] if last_is_sorted else 0
    shared = bits[0] if compressed_as else sum(bits) - sorted_bits  # no two buckets may count one row
    bucket_bits = min(max(entry_bits - _BITS_IN_A_BUCKET, 0), _MOST_BUCKET_BITS, shared)
    low_bits = sum(bits) - bucket_bits
    if sum(bits) > 63 or low_bits + entry_bits > 64 or count >= 2**31:
        return None
    if any(t.shape != (count,) or t.dtype not in INDICES for t in coordinates):
        return None
    if (
        values is not None
        and accumulation_dtype(values.dtype) == torch.float32
        and low_bits <= 32
        and places is None
    ):
        entry_bits = 32  # the words carry the values
    dtype = ids.dtype if all(t.dtype == ids.dtype for t in coordinates) else torch.int64
    if (kernel := _kernel(len(sizes), dtype, dtype_of(values), compressed_as)) is None:
        return None

    def empty(*shape: int) -> Tensor:
        return ids.new_empty(shape, dtype=torch.int64)

    coordinates, threads = [t.to(dtype).contiguous() for t in coordinates], torch.get_num_threads()
    buckets, values = 1 << bucket_bits, None if values is None else values.contiguous()
    cursors, pieces = empty(threads << _MOST_BUCKET_BITS), empty(buckets + TASKS_PER_THREAD * threads + 1, 3)
    work = [empty(count), empty(count), cursors, empty(buckets + 1), pieces]

    def launch(stage: int, rows: Sequence[Tensor | None], outputs: Sequence[Tensor | None]) -> int:
        fields = []
        for d, (t, row, size) in enumerate(zip(coordinates, rows, sizes, strict=True)):
            fields += [t.data_ptr(), address_of(row), size, sum(bits[d + 1 :]), (1 << bits[d]) - 1]
        fields += map(address_of, (*work, values, *outputs, places))
        return kernel(*fields, count, bucket_bits, low_bits, sorted_bits, entry_bits, stage, threads)

    if count and not launch(0, [None] * len(sizes), [None] * 3):
        return None
    groups = int(pieces[-1, -1]) if count else 0
    if compressed_as:
        indices = [
            ids.new_zeros(sizes[0] + 1, dtype=compressed_as),
            ids.new_empty(groups, dtype=compressed_as),
        ]
    else:
        indices = [empty(len(sizes), groups)]
    if values is None:
        result = Grouped(indices, None, empty(count), empty(groups + 1))
    else:
        result = Grouped(indices, values.new_empty(groups), None, None)
    if not count:
        return result._replace(offsets=None if result.offsets is None else result.offsets.zero_())
    launch(1, indices if compressed_as else indices[0].unbind(), result[1:])
    if compressed_as:
        indices[0].cumsum_(0)
    return result
