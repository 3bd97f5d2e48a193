"""A checked copy of indices, whose check fails on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.updates import SKIPPED
from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, positions
from sparse_dispatch.lowering.torch_internals import assert_in_graph

_SKIPPED = tl.constexpr(SKIPPED)


@triton.jit(do_not_specialize=["count", "bound"])
def copy_indices_kernel(
    indices: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    copy: tl.tensor,
    valid: tl.tensor,
    FORM: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    k = positions(POSITIONS)
    live = k < count
    ids = tl.load(indices + k * stride, live, other=0).to(tl.int64)
    if FORM == "from_end":
        ids = tl.where(ids < 0, ids + bound, ids)
    wrong = (ids < 0) | (ids >= bound)
    if FORM == "terms":
        wrong = wrong & (ids != _SKIPPED)
        ids = tl.where(ids == _SKIPPED, bound, ids)
    if FORM == "offsets":
        wrong |= ids < tl.load(indices + (k - 1) * stride, live & (k > 0), other=0)
        wrong |= ((k == 0) & (ids != 0)) | ((k == count - 1) & (ids != bound - 1))
    tl.store(copy + k, tl.where(wrong, 0, ids).to(copy.dtype.element_ty), live)
    if tl.max((wrong & live).to(tl.int32)) != 0:
        tl.store(valid, 0)


def asserted_copy(indices: Tensor, bound: int, dtype: torch.dtype, problem: str, form: str = "ids") -> Tensor:
    """Of indices in [0, bound). What is wrong is copied as 0, and fails an assertion that names `problem`.

    The form "offsets" must also rise from 0 to bound - 1. In "from_end", negative ids count from the end. In
    "terms", SKIPPED is allowed, and becomes `bound`.
    """
    count, copy = len(indices), indices.new_empty(len(indices), dtype=dtype)
    valid = indices.new_ones((), dtype=torch.int32)
    launch(
        copy_indices_kernel,
        indices.device,
        triton.cdiv(count, POSITIONS),
        *(indices, indices.stride(0), count, bound, copy, valid),
        FORM=form,
        POSITIONS=POSITIONS,
    )
    assert_in_graph(valid, problem[:250])  # CUDA takes no longer message
    return copy
