"""The kernels in plain torch: for any dtype and device, and for the other kernels to be tested against."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis
from sparse_dispatch.lowering.epilogue import Epilogue

_CHUNK_ELEMENTS = 1 << 22


def _chunks(nnz: int, width: int) -> Iterator[slice]:
    """Slices of the entries, so that no temporary holds nnz x width elements."""
    step = max(_CHUNK_ELEMENTS // width, 1)
    return (slice(start, start + step) for start in range(0, nnz, step))


def segment_reduce(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    sums = x.new_zeros((row.size, x.size(1)), dtype=acc)
    for chunk in _chunks(row.nnz, x.size(1)):
        terms = x[col.ids[chunk]].to(acc)
        if weights is not None:
            terms *= weights[chunk, None]
        sums.index_add_(0, row.ids[chunk].long(), terms)
    for output, result in zip(outputs, epilogue.evaluate(sums, operands), strict=True):
        output.copy_(result)


def sampled_dot(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    for chunk in _chunks(row.nnz, p.size(1)):
        output[chunk] = (p[row.ids[chunk]].to(acc) * q[col.ids[chunk]].to(acc)).sum(1)
