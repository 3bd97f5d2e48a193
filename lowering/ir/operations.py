"""What an expression can do. Every value has the accumulation dtype; truth values are 0 and 1."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

SUM_WIDTH, ROW_MEAN = "sum_width", "row_mean"
PRODUCT, REPEAT, SUM_GROUPS = "product", "repeat", "sum_groups"
COUNTED = (REPEAT, SUM_GROUPS)  # their second argument is a count, not a value

_UNARY = "neg abs relu exp expm1 log log1p erf tanh sqrt sigmoid sin cos"
_BINARY = "add sub mul div maximum minimum eq ne lt le gt ge"


class Operation(NamedTuple):
    arity: int
    reference: Callable[..., Tensor]  # on tensors whose last dimension is the width


def _rounding(dtype: torch.dtype) -> Operation:
    return Operation(1, lambda a: a.to(dtype))


# csrc/pointwise.h and kernels/triton/pointwise.py define the same names.
POINTWISE = {
    **{name: Operation(1, getattr(torch, name)) for name in _UNARY.split()},
    **{name: Operation(2, getattr(torch, name)) for name in _BINARY.split()},
    "where": Operation(3, lambda condition, a, b: torch.where(condition != 0, a, b)),
    **{f"to_{name}": _rounding(getattr(torch, name)) for name in ("float32", "float16", "bfloat16")},
}
OPERATIONS = {
    **POINTWISE,
    SUM_WIDTH: Operation(1, lambda a: a.sum(-1, True)),
    ROW_MEAN: Operation(1, lambda a: a.mean(-1, True)),
    PRODUCT: Operation(2, lambda a, weights: a @ weights.view(a.size(-1), -1)),
    REPEAT: Operation(2, lambda a, count: a.repeat_interleave(int(count), -1)),
    SUM_GROUPS: Operation(2, lambda a, count: a.unflatten(-1, (-1, int(count))).sum(-1)),
}


def width_of(operation: str, arguments: tuple[Any, ...], widths: list[int], broadcast: int) -> int:
    if operation == PRODUCT:
        return widths[1] // widths[0]
    if operation in COUNTED:
        return widths[0] * int(arguments[1]) if operation == REPEAT else widths[0] // int(arguments[1])
    return 1 if operation in (SUM_WIDTH, ROW_MEAN) else broadcast
