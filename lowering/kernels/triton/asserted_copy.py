"""A checked copy of indices, whose check fails on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.updates import SKIPPED
from sparse_dispatch.lowering.kernels.triton.launch import ASSERTING, cdiv, launch, require
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, positions

_SKIPPED = tl.constexpr(SKIPPED)


@triton.jit(do_not_specialize=["count", "bound"])
def copy_indices_kernel(
    indices: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    bound: tl.tensor,
    copy: tl.tensor,
    PROBLEM: tl.constexpr,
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
    require(~(wrong & live), PROBLEM)


def asserted_copy(indices: Tensor, bound: int, dtype: torch.dtype, problem: str, form: str = "ids") -> Tensor:
    """Of indices in [0, bound). What is wrong is copied as 0, and fails an assertion that names `problem`.

    The form "offsets" must also rise from 0 to bound - 1. In "from_end", negative ids count from the end. In
    "terms", SKIPPED is allowed, and becomes `bound`. Each wording of `problem` is compiled anew.
    """
    count, copy = len(indices), indices.new_empty(len(indices), dtype=dtype)
    launch(
        copy_indices_kernel,
        indices.device,
        cdiv(count, POSITIONS),
        *(indices, indices.stride(0), count, bound, copy),
        PROBLEM=problem,
        FORM=form,
        POSITIONS=POSITIONS,
        **ASSERTING,
    )
    return copy
