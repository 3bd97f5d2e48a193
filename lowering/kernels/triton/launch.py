"""What the launchers share."""

import contextlib
from typing import Any

import torch
import triton.language as tl

ACCUMULATORS = {torch.float32: tl.float32, torch.float64: tl.float64}
WARPS = 4
_MOST_REGISTERS = 128  # left to itself, ptxas spills to save a few


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
    """Triton launches on the current device, which need not be that of the operands."""
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[(programs,)](*arguments, **constants, num_warps=WARPS, maxnreg=_MOST_REGISTERS)
