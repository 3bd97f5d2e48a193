"""The id of each entry, from offsets, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, last_not_above, positions


@triton.jit(do_not_specialize=["rows", "nnz"])
def expand_offsets_kernel(
    offsets: tl.tensor, rows: tl.tensor, nnz: tl.tensor, ids: tl.tensor, POSITIONS: tl.constexpr
) -> None:
    k = positions(POSITIONS)
    tl.store(ids + k, last_not_above(offsets, rows, k).to(ids.dtype.element_ty), k < nnz)


def expand_offsets(offsets: Tensor, nnz: int, dtype: torch.dtype) -> Tensor:
    ids, programs = offsets.new_empty(nnz, dtype=dtype), triton.cdiv(nnz, POSITIONS)
    launch(
        expand_offsets_kernel, ids.device, programs, offsets, len(offsets) - 1, nnz, ids, POSITIONS=POSITIONS
    )
    return ids
