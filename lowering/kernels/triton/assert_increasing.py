"""Asserts on the device that entries are sorted and distinct."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.triton.launch import ASSERTING, cdiv, launch, require
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, last_not_above, positions


@triton.jit(do_not_specialize=["rows", "nnz"])
def check_order_kernel(
    offsets: tl.tensor,
    rows: tl.tensor,
    minor_first: tl.tuple,
    nnz: tl.tensor,
    PROBLEM: tl.constexpr,
    STRICTLY: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    k = positions(POSITIONS)
    live = (k > 0) & (k < nnz)
    rises = k < 0 if STRICTLY else k >= 0
    for d in tl.static_range(len(minor_first)):
        here, before = (
            tl.load(minor_first[d] + k, live, other=0),
            tl.load(minor_first[d] + k - 1, live, other=0),
        )
        rises = (here > before) | ((here == before) & rises)
    if offsets is not None:
        rises |= tl.load(offsets + last_not_above(offsets, rows, k)) == k
    require(rises | ~live, PROBLEM)


def assert_increasing(
    indices: Sequence[Tensor], compressed: int | None, problem: str, strictly: bool = True
) -> None:
    """The indices need not be in range: nothing is read through them."""
    ids = [t.contiguous() for t in indices]
    offsets = None if compressed is None else ids.pop(compressed)
    nnz = len(ids[0])
    launch(
        check_order_kernel,
        ids[0].device,
        cdiv(nnz, POSITIONS),
        *(offsets, 0 if offsets is None else len(offsets), tuple(ids[::-1]), nnz),
        PROBLEM=problem,
        STRICTLY=strictly,
        POSITIONS=POSITIONS,
        **ASSERTING,
    )
