"""repeat_indices in Triton."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.triton.launch import launch

_POSITIONS = 512


@triton.jit
def repeat_indices_kernel(
    sources: tl.tensor, dims: tl.tensor, output: tl.tensor, total: tl.tensor, POSITIONS: tl.constexpr
) -> None:
    p = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    live = p < total
    for d in tl.static_range(len(sources)):
        q = p // tl.load(dims + 3 * d) % tl.load(dims + 3 * d + 1)
        if tl.load(dims + 3 * d + 2) != 0:
            q = tl.load(sources[d] + q, live, other=0).to(tl.int64)
        tl.store(output + p, q.to(output.dtype.element_ty), live)
        output += total


def repeat_indices(
    sources: Sequence[Tensor | None], steps: Sequence[int], sizes: Sequence[int], output: Tensor
) -> None:
    described = [(step, size, t is not None) for t, step, size in zip(sources, steps, sizes, strict=True)]
    dims, total = torch.tensor(described, device=output.device), output.size(1)
    pointers = tuple(output if t is None else t for t in sources)
    programs = triton.cdiv(total, _POSITIONS)
    launch(
        repeat_indices_kernel, output.device, programs, pointers, dims, output, total, POSITIONS=_POSITIONS
    )
