"""Asserts on the device that entries are sorted and distinct."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, last_not_above, positions
from sparse_dispatch.lowering.torch_internals import assert_in_graph


@triton.jit(do_not_specialize=["rows", "nnz"])
def check_order_kernel(
    offsets: tl.tensor,
    rows: tl.tensor,
    minor_first: tl.tuple,
    nnz: tl.tensor,
    valid: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    k = positions(POSITIONS)
    live = (k > 0) & (k < nnz)
    rises = k < 0
    for d in tl.static_range(len(minor_first)):
        here, before = (
            tl.load(minor_first[d] + k, live, other=0),
            tl.load(minor_first[d] + k - 1, live, other=0),
        )
        rises = (here > before) | ((here == before) & rises)
    if offsets is not None:
        rises |= tl.load(offsets + last_not_above(offsets, rows, k)) == k
    if tl.max((live & ~rises).to(tl.int32)) != 0:
        tl.store(valid, 0)


def assert_increasing(indices: Sequence[Tensor], compressed: int | None, problem: str) -> None:
    """The indices need not be in range: nothing is read through them."""
    ids = [t.contiguous() for t in indices]
    offsets = None if compressed is None else ids.pop(compressed)
    nnz, valid = len(ids[0]), ids[0].new_ones((), dtype=torch.int32)
    launch(
        check_order_kernel,
        valid.device,
        triton.cdiv(nnz, POSITIONS),
        *(offsets, 0 if offsets is None else len(offsets), tuple(ids[::-1]), nnz, valid),
        POSITIONS=POSITIONS,
    )
    assert_in_graph(valid, problem)
