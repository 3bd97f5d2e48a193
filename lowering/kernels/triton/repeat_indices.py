"""repeat_indices in Triton."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, positions


@triton.jit(do_not_specialize=["step", "size"])
def repeat_indices_kernel(
    source: tl.tensor,
    step: tl.tensor,
    size: tl.tensor,
    output: tl.tensor,
    total: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    p = positions(POSITIONS)
    q = p // step % size
    ids = q if source is None else tl.load(source + q)
    tl.store(output + p, ids.to(output.dtype.element_ty), p < total)


def repeat_indices(
    sources: Sequence[Tensor | None], steps: Sequence[int], sizes: Sequence[int], output: Tensor
) -> None:
    total = output.size(1)
    programs = triton.cdiv(total, POSITIONS)
    for arguments in zip(sources, steps, sizes, output, strict=True):
        launch(repeat_indices_kernel, output.device, programs, *arguments, total, POSITIONS=POSITIONS)
