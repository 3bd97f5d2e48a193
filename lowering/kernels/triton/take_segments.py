"""take_segments in Triton. Programs copy equal numbers of words, whatever the segments and the dtype."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, last_not_above, positions

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@triton.jit(do_not_specialize=["segments", "total"])
def take_segments_kernel(
    starts: tl.tensor,
    offsets: tl.tensor,
    segments: tl.tensor,
    source: tl.tensor,
    width: tl.tensor,
    output: tl.tensor,
    total: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    word = positions(POSITIONS)
    segment = last_not_above(offsets, segments, word // width)
    shift = tl.load(starts + segment) - tl.load(offsets + segment)
    tl.store(output + word, tl.load(source + word + shift * width, word < total), word < total)


def take_segments(starts: Tensor, offsets: Tensor, source: Tensor, output: Tensor) -> None:
    kind = _WORDS.get(output.element_size(), torch.int64)
    source = source.resolve_conj().resolve_neg().contiguous()
    given, taken = (t.as_strided([t.numel()], [1]).view(kind) for t in (source, output))
    launch(
        take_segments_kernel,
        output.device,
        triton.cdiv(len(taken), POSITIONS),
        *(starts, offsets, len(starts), given, len(taken) // len(output), taken, len(taken)),
        POSITIONS=POSITIONS,
    )
