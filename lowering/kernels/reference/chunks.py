"""Slices that bound the temporaries of the reference kernels."""

from collections.abc import Iterator

_CHUNK_ELEMENTS = 1 << 22


def chunks(nnz: int, width: int) -> Iterator[slice]:
    """Slices of the entries, so that no temporary holds nnz x width elements."""
    step = max(_CHUNK_ELEMENTS // width, 1)
    return (slice(start, start + step) for start in range(0, nnz, step))
