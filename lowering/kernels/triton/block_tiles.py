"""How the Triton kernels on blocks use `tl.dot`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.torch_internals import hint_of

_LEAST_SIDE, _LEAST_AREA = 4, 32  # of a block; smaller ones would be nearly all padding
LEAST_TILE, _MOST_TILE, _MOST_SAMPLES = 16, 32, 64


@triton.jit
def add_product(
    acc: tl.tensor, left: tl.tensor, right: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    return tl.dot(left.to(OPERAND), right.to(OPERAND), acc, input_precision=PRECISION)


def suits_dot(height: int, breadth: int, acc: torch.dtype) -> bool:
    return acc == torch.float32 and min(height, breadth) >= _LEAST_SIDE and height * breadth >= _LEAST_AREA


def dot_constants(samples: int, height: int, breadth: int, left: Tensor, right: Tensor) -> dict[str, Any]:
    """A block's shape, that of the tiles that cover it, and the arithmetic."""
    halves = {torch.float16: tl.float16}
    if isinstance(add_product, triton.JITFunction):  # the interpreter's bfloat16 arithmetic is wrong
        halves[torch.bfloat16] = tl.bfloat16
    allows_tf32 = (
        left.dtype == right.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    # Larger tiles than these spill registers, soonest in float32 and where they overhang a block.
    down, across = (LEAST_TILE if side % _MOST_TILE else _MOST_TILE for side in (height, breadth))
    operand = halves.get(left.dtype, tl.float32) if left.dtype == right.dtype else tl.float32
    is_ragged = height % LEAST_TILE or breadth % LEAST_TILE
    most_samples = _MOST_SAMPLES if operand != tl.float32 else LEAST_TILE if is_ragged else _MOST_TILE
    return {
        "SAMPLES": min(
            max(triton.next_power_of_2(hint_of(samples) or _MOST_SAMPLES), LEAST_TILE), most_samples
        ),
        "HEIGHT": height,
        "BREADTH": breadth,
        "DOWN": down,
        "ACROSS": across,
        "OPERAND": operand,
        "PRECISION": "tf32" if allows_tf32 else "ieee",
    }
