"""Work on index tensors: a C++ kernel on the CPU, Triton or CUB on a GPU, ATen elsewhere."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import index_dtype
from sparse_dispatch.lowering.kernels import cub
from sparse_dispatch.lowering.kernels.build import CPP_TYPES, Kernel, build
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_cpp, runs_triton
from sparse_dispatch.lowering.torch_internals import empty_on_cpu

DIGIT_BITS = 11
_MOST_COUNTED = 1 << 16  # ids and groups; beyond the cache, the radix sort wins


@functools.cache
def _same_indices_kernel(original: torch.dtype, copy: torch.dtype) -> Kernel | None:
    config = f"using Original = {CPP_TYPES[original]}; using Copy = {CPP_TYPES[copy]};"
    return build("same_indices", config, fields=5, returns=True)


def same_indices(original: Tensor, copy: Tensor) -> bool:
    kernel = _same_indices_kernel(original.dtype, copy.dtype) if runs_cpp(original) else None
    if kernel is None:
        return bool((original == copy).all())
    threads = torch.get_num_threads()
    return bool(kernel(original.data_ptr(), copy.data_ptr(), original.stride(0), copy.numel(), threads))


@functools.cache
def _copy_kernel(original: torch.dtype, copy: torch.dtype, are_offsets: bool) -> Kernel | None:
    config = f"using Original = {CPP_TYPES[original]}; using Copy = {CPP_TYPES[copy]};"
    return build("copy_indices", f"{config} static constexpr bool kOffsets = {are_offsets:d};", 5, True)


def copy_if_valid(
    indices: Tensor, bound: int, dtype: torch.dtype, are_offsets: bool = False
) -> Tensor | None:
    """A contiguous copy, if all indices lie in [0, bound) and offsets do not decrease. It waits for a GPU."""
    kernel = _copy_kernel(indices.dtype, dtype, are_offsets) if runs_cpp(indices) else None
    if kernel is None:
        invalid = (indices < 0) | (indices.long() >= bound)
        if are_offsets:
            invalid[1:] |= indices[1:] < indices[:-1]
        return None if invalid.any() else indices.to(dtype, copy=True, memory_format=torch.contiguous_format)
    indices, copy = indices.contiguous(), indices.new_empty(indices.shape, dtype=dtype)
    valid = kernel(indices.data_ptr(), copy.data_ptr(), copy.numel(), bound, torch.get_num_threads())
    return copy if valid else None


@functools.cache
def _expand_kernel(offset: torch.dtype, id: torch.dtype) -> Kernel | None:
    return build(
        "expand_offsets", f"using Offset = {CPP_TYPES[offset]}; using Id = {CPP_TYPES[id]};", fields=4
    )


def expand_offsets(offsets: Tensor, nnz: int, dtype: torch.dtype) -> Tensor:
    """From offsets that are checked and contiguous."""
    if runs_triton(offsets.device):
        return kernels_on(offsets.device).expand_offsets(offsets, nnz, dtype)  # type: ignore[no-any-return]
    kernel = _expand_kernel(offsets.dtype, dtype) if runs_cpp(offsets) else None
    if kernel is None:
        return torch.repeat_interleave(offsets.diff(), output_size=nnz).to(dtype)
    ids = offsets.new_empty(nnz, dtype=dtype)
    kernel(offsets.data_ptr(), ids.data_ptr(), offsets.numel() - 1, torch.get_num_threads())
    return ids


@functools.cache
def _sort_kernel(key: torch.dtype, order: torch.dtype) -> Kernel | None:
    config = f"using Key = {CPP_TYPES[key]}; using Position = {CPP_TYPES[order]};"
    return build("sort_keys", f"{config} static constexpr int kDigitBits = {DIGIT_BITS};", fields=9)


def sort_keys(keys: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """A stable sort of keys known to lie in [0, bound): the sorted keys, and where each came from."""
    count, threads = keys.numel(), torch.get_num_threads()
    key_bits, position_bits = max(bound - 1, 1).bit_length(), count.bit_length()
    order_dtype = index_dtype(count)
    if cub.serves(keys):
        return cub.sort_keys(keys, key_bits)
    kernel = (
        _sort_kernel(keys.dtype, order_dtype) if runs_cpp(keys) and key_bits + position_bits <= 64 else None
    )
    if kernel is None:
        ordered, order = keys.sort(stable=True)
        return ordered, order.to(order_dtype)
    keys = keys.contiguous()
    ordered, order = torch.empty_like(keys), keys.new_empty(count, dtype=order_dtype)
    scratch = keys.new_empty(2 * count, dtype=torch.int64)
    cursors = keys.new_empty(threads << DIGIT_BITS, dtype=torch.int64)
    pointers = [t.data_ptr() for t in (keys, ordered, order, scratch, cursors)]
    kernel(*pointers, count, key_bits, position_bits, threads)
    return ordered, order


@functools.cache
def _group_kernel() -> Kernel | None:
    return build("group_ids", "", fields=5, returns=True)


def group_few_ids(ids: Tensor, size: int) -> tuple[Tensor, Tensor | None, int] | None:
    """Of checked, contiguous ids: offsets, order and the longest group. None if this is no short list."""
    count = ids.numel()
    serves = count + size <= _MOST_COUNTED and ids.dtype == torch.int32 and runs_cpp(ids)
    if not serves or (kernel := _group_kernel()) is None:
        return None
    offsets, order = empty_on_cpu((size + 1,), (1,), torch.int32), empty_on_cpu((count,), (1,), torch.int32)
    longest, in_order = divmod(kernel(ids.data_ptr(), offsets.data_ptr(), order.data_ptr(), count, size), 2)
    return offsets, None if in_order else order, longest


def offsets_of(sorted_ids: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    bounds = torch.arange(size + 1, dtype=index_dtype(size), device=sorted_ids.device)
    return torch.searchsorted(sorted_ids.contiguous(), bounds, out_int32=dtype == torch.int32)


def find_runs(sorted_keys: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets of the runs of equal keys, padded with empty runs to one for each key, and their number."""
    if cub.serves(sorted_keys):
        return cub.find_runs(sorted_keys)
    count = len(sorted_keys)
    starts = sorted_keys.new_ones(count, dtype=torch.bool)
    torch.ne(sorted_keys[1:], sorted_keys[:-1], out=starts[1:])
    return offsets_of(starts.cumsum(0).sub_(1), count, index_dtype(count)), starts.sum()


@functools.cache
def _extents_kernel(offset: torch.dtype, id: torch.dtype) -> Kernel | None:
    return build(
        "segment_extents", f"using Offset = {CPP_TYPES[offset]}; using Id = {CPP_TYPES[id]};", 7, True
    )


def segment_extents(offsets: Tensor, chosen: Tensor, length: int) -> tuple[Tensor, Tensor] | None:
    """The start of each chosen segment, and their offsets side by side. None if an index is bad."""
    segments, count = offsets.numel() - 1, chosen.numel()
    if kernel := _extents_kernel(offsets.dtype, chosen.dtype) if runs_cpp(offsets) else None:
        starts, taken = (empty_on_cpu((n,), (1,), torch.int64) for n in (count, count + 1))
        arrays = offsets.contiguous(), chosen.contiguous(), starts, taken
        return (starts, taken) if kernel(*[t.data_ptr() for t in arrays], segments, length, count) else None
    if copy_if_valid(chosen, segments, torch.int64) is None:
        return None
    starts, ends = offsets[chosen].long(), offsets[1:][chosen].long()
    if ((starts < 0) | (ends < starts) | (ends > length)).any():
        return None
    return starts, torch.cat([starts.new_zeros(1), (ends - starts).cumsum(0)])
