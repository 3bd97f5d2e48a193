"""Huge pages for tensors whose rows are read in random order: with small ones, each row misses the TLB."""

import ctypes
import functools
import mmap
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # from Linux 6.1; older kernels refuse it
# From this size, the misses of so many reads of each row cost about as much as moving the pages.
_LEAST_BYTES, _LEAST_READS = 64 << 20, 32

_reads: weakref.WeakKeyDictionary[torch.UntypedStorage, float] = weakref.WeakKeyDictionary()


@functools.cache
def _has_huge_pages() -> bool:
    try:
        return "[never]" not in _SETTING.read_text()
    except OSError:
        return False


def _advise(x: Tensor, advice: int) -> None:
    """Of the whole pages in a contiguous tensor."""
    first = -(-x.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (x.data_ptr() + x.nbytes - first) // _HUGE_PAGE * _HUGE_PAGE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), advice)


def filled(shape: Sequence[int], value: complex, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE and _has_huge_pages():
        _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor.fill_(value)


def note_gather(x: Tensor, rows_read: int) -> None:
    """Once that has paid for itself, Linux moves `x` to huge pages. Its address and contents stay."""
    if x.nbytes < _LEAST_BYTES or not (x.is_contiguous() and _has_huge_pages()):
        return
    before = _reads.get(storage := x.untyped_storage(), 0)
    _reads[storage] = after = before + rows_read / x.size(0)
    if before < _LEAST_READS <= after:
        _advise(x, _MADV_COLLAPSE)
