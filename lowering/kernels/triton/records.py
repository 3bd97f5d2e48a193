"""Sizes and addresses on the device, for kernels with more tables than a launch has arguments."""

import array
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.update_dense import decoded, encoded

_WORDS = 64  # that one launch writes


@triton.jit
def write_records_kernel(records: tl.tensor, halves: tl.tuple, WORDS: tl.constexpr) -> None:
    for i in tl.static_range(WORDS):
        tl.store(records + i, decoded(halves[2 * i], halves[2 * i + 1]).to(tl.int64, bitcast=True))


def written_by_launches(words: "array.array[int]", device: torch.device) -> Tensor:
    """The words go as arguments, which a CUDA graph keeps. Zeros follow them."""
    padded = words + array.array("q", [0] * (-len(words) % _WORDS))
    records, bits = torch.empty(len(padded), dtype=torch.int64, device=device), memoryview(padded).cast("B")
    for start in range(0, len(padded), _WORDS):
        halves = tuple(encoded(bits[8 * start : 8 * (start + _WORDS)].cast("d")))
        launch(write_records_kernel, device, 1, records[start:], halves, WORDS=_WORDS)
    return records


def on_device(words: "array.array[int]", device: torch.device, pointed_to: Sequence[Any]) -> Tensor:
    """The host does not wait. The result holds the tensors whose addresses are among the words."""
    if streams.is_capturing(device):  # a replay would copy from the host's memory again
        records = written_by_launches(words, device)
    else:
        staged = torch.frombuffer(words, dtype=torch.int64)
        staged = staged.pin_memory() if device.type == "cuda" else staged
        records = staged.to(device, non_blocking=True, copy=True)
    vars(records)["pointed_to"] = tuple(pointed_to)
    return records


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(DTYPE))


@triton.jit
def spread(word: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The interpreter fails on a mask to which a comparison of scalars was broadcast."""
    return word + tl.zeros(like.shape, tl.int64)


@triton.jit
def record_holding(starts: tl.tensor, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """The last of `count` records that starts at or before this scalar."""
    found = tl.full((), 0, tl.int64)
    while count > 1:
        half = count // 2
        found = tl.where(tl.load(starts + found + half) <= value, found + half, found)
        count -= half
    return found
