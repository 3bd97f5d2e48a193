"""How kernels need their operands in memory: whole rows, on huge pages if they are read in random order."""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_COLLAPSE = 25  # from Linux 6.1; older kernels refuse it
# From this size, reading a row from small pages costs about as much more as moving so many bytes.
_LEAST_BYTES, _BYTES_A_READ = 96 << 20, 24

# Off unless asked for: moving the user's pages ends their sharing with forked processes.
_MOVES_OPERANDS = os.environ.get("SPARSE_DISPATCH_HUGE_PAGES") == "1"

_reads: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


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
    """Linux moves `x` to huge pages once its reads have lost the time that this takes. Its address stays."""
    if not (_MOVES_OPERANDS and x.nbytes >= _LEAST_BYTES and x.is_contiguous() and _has_huge_pages()):
        return
    before = _reads.get(storage := x.untyped_storage(), 0)
    _reads[storage] = after = before + rows_read
    if before < x.nbytes // _BYTES_A_READ <= after:
        _advise(x, _MADV_COLLAPSE)


def as_rows(x: Tensor) -> Tensor:
    """A vector or matrix as a matrix whose rows a kernel can read straight from memory."""
    if x.dim() == 1:
        return x.unsqueeze(1)
    return x if x.stride(1) == 1 or x.size(1) == 1 else x.contiguous()
