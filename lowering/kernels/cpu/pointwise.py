"""The steps of any program as C++, for csrc/pointwise.h."""

import math
from collections.abc import Callable

from sparse_dispatch.lowering.ir.program import Argument, Step


def value_source(argument: Argument, vector: str = "V") -> str:
    if isinstance(argument, str):
        return argument
    literal = argument.hex()
    if not math.isfinite(argument):
        literal = literal.replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
    return f"sd::splat<{vector}>(Acc({literal}))"


def step_source(step: Step, value: Callable[[Argument], str] = value_source, same_bits: bool = False) -> str:
    """With `same_bits`, a product is never fused into the sum after it; see Note [Edge programs]."""
    call = f"sd::op::{step.operation}({', '.join(map(value, step.arguments))})"
    return f"sd::rounded({call})" if same_bits and step.operation == "mul" else call
