"""The launcher of csrc/masked_attention.h."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.build import Kernel, build, instruction_set
from sparse_dispatch.lowering.kernels.cpu.config import declarations
from sparse_dispatch.lowering.kernels.cpu.tile_mask import ROWS

_CHUNK, _OPERANDS = 48, 9  # as in the kernel
WIDEST = 512  # a few tiles of a head are on the stack


@functools.cache
def kernel_for(acc: torch.dtype, bias: torch.dtype, width: int) -> Kernel | None:
    config = declarations(Acc=acc, Bias=bias, kLanes=instruction_set()[0] // acc.itemsize, kWidth=width)
    return build("masked_attention", config, fields=53)


def _fields(x: Tensor | None) -> tuple[int, ...]:
    if x is None:
        return 0, 0, 0, 0
    return x.data_ptr(), *[
        stride * (size != 1) for stride, size in zip(x.stride()[:3], x.shape, strict=False)
    ]


def masked_attention(
    kernel: Kernel, operands: Sequence[Tensor], bias: Tensor | None, words: Tensor, scale: float
) -> None:
    """The operands are q, k, v, out and logsumexp, and for backward the gradients of out, q, k and v."""
    (q, k), threads = operands[:2], torch.get_num_threads()
    (batches, heads, queries, _), (_, shared, keys, _) = q.shape, k.shape
    tensors = *operands, *[None] * (_OPERANDS - len(operands)), bias, words
    room = threads * (keys + _CHUNK)
    scratch = q.new_full((), scale), q.new_empty(room * ROWS), words.new_empty(room)
    fields = [n for x in tensors for n in _fields(x)]
    kernel(*fields, *(x.data_ptr() for x in scratch), batches, heads, heads // shared, queries, keys, threads)
