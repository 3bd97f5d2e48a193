"""The launcher of csrc/sampled_dot.h."""

import functools

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import MOST_VECTORS, address_of, declarations, lanes_for
from sparse_dispatch.lowering.kernels.memory import note_gather
from sparse_dispatch.lowering.kernels.reference import sampled_dot as reference


@functools.cache
def _kernel(
    dtypes: tuple[torch.dtype, ...], acc: torch.dtype, lanes: int, vectors: int, rows_in_order: bool
) -> Kernel | None:
    types = dict(zip(("Row", "Col", "P", "Q", "Output"), dtypes, strict=True))
    config = declarations(**types, Acc=acc, kLanes=lanes, kVectors=vectors, kRowsInOrder=rows_in_order)
    return build("sampled_dot", config, fields=10)


def sampled_dot(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    if col.in_order and not row.in_order:
        row, col, p, q = col, row, q, p
    width = p.size(1)
    lanes = lanes_for(width, acc)
    tensors = (row.ids, col.ids, p, q, output)
    vectors = min(width // lanes, MOST_VECTORS)
    kernel = _kernel(tuple(t.dtype for t in tensors), acc, lanes, vectors, row.in_order)
    if kernel is None:
        return reference.sampled_dot(row, col, p, q, acc, output)
    note_gather(q, row.nnz)
    if not row.in_order:
        note_gather(p, row.nnz)
    kernel(*map(address_of, tensors), p.stride(0), q.stride(0), row.nnz, width, torch.get_num_threads())
