"""The launcher of csrc/sampled_dot.h."""

import functools
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.build import Kernel, Recipe, build
from sparse_dispatch.lowering.kernels.cpu.config import MOST_VECTORS, address_of, declarations, lanes_for
from sparse_dispatch.lowering.kernels.cpu.hot import is_hot
from sparse_dispatch.lowering.kernels.memory import as_rows, note_gather
from sparse_dispatch.lowering.kernels.reference import sampled_dot as reference


def _recipe(
    dtypes: tuple[torch.dtype, ...], acc: torch.dtype, lanes: int, vectors: int, rows_in_order: bool
) -> Recipe:
    types = dict(zip(("Row", "Col", "P", "Q", "Output"), dtypes, strict=True))
    config = declarations(**types, Acc=acc, kLanes=lanes, kVectors=vectors, kRowsInOrder=rows_in_order)
    return "sampled_dot", config, 10, False


@functools.cache
def _kernel(*key: Any) -> Kernel | None:
    return build(*_recipe(*key))


def sampled_dot(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    if col.in_order and not row.in_order:
        row, col, p, q = col, row, q, p
    width, dots = p.size(1), output
    lanes = lanes_for(width, acc)
    tensors = (row.ids, col.ids, p, q, output)
    key = tuple(t.dtype for t in tensors), acc, lanes, min(width // lanes, MOST_VECTORS), row.in_order
    if not is_hot(_recipe, key, width, (row.nnz + row.size + col.size) * width):  # see Note [General kernels]
        p, q, dots = as_rows(p.to(acc)), as_rows(q.to(acc)), output.to(acc)
        tensors = (row.ids, col.ids, p, q, dots)
        key = tuple(t.dtype for t in tensors), acc, lanes, 2, True
    if (kernel := _kernel(*key)) is None:
        return reference.sampled_dot(row, col, p, q, acc, output)
    note_gather(q, row.nnz)
    if not row.in_order:
        note_gather(p, row.nnz)
    kernel(*map(address_of, tensors), p.stride(0), q.stride(0), row.nnz, width, torch.get_num_threads())
    if dots is not output:
        output.copy_(dots)
