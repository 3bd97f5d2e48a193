"""An epilogue as C++."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_dispatch.lowering.epilogue import Argument, Epilogue
from sparse_dispatch.lowering.kernels.build import CPP_TYPES


class Operand(NamedTuple):
    dtype: torch.dtype
    varies_in_row: bool


def _expression(argument: Argument) -> str:
    if isinstance(argument, str):
        return argument
    literal = argument.hex()
    if not math.isfinite(argument):
        literal = literal.replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
    return f"sd::splat<V>(Acc({literal}))"


def epilogue_struct(epilogue: Epilogue, operands: Sequence[Operand], outputs: Sequence[torch.dtype]) -> str:
    """Its fields are each operand's address and row stride, then each output's address."""
    fields, body, prepare = [], [], []
    for i, (dtype, varies_in_row) in enumerate(operands):
        fields.append(f"const {CPP_TYPES[dtype]}* in{i}; int64_t stride{i};")
        if varies_in_row:
            body.append(f"const V x{i} = sd::load<Acc, kLanes>(in{i} + row * stride{i} + column);")
        else:
            body.append(f"const V x{i} = sd::splat<V>(sd::load_one<Acc>(in{i} + row * stride{i}));")
    for i, (operation, arguments) in enumerate(epilogue.steps):
        body.append(f"const V t{i} = sd::op::{operation}({', '.join(map(_expression, arguments))});")
    for i, (result, dtype) in enumerate(zip(epilogue.results, outputs, strict=True)):
        fields.append(f"{CPP_TYPES[dtype]}* out{i};")
        body.append(f"sd::store(out{i} + row * width + column, {result});")
        prepare.append(f"sd::advise_huge_pages(out{i}, count * sizeof *out{i});")
    return "\n".join(
        [
            "struct Epilogue {",
            "using V = sd::Vec<Acc, kLanes>;",
            *fields,
            "void prepare_outputs(int64_t count) const {",
            *prepare,
            "}",
            "SD_INLINE void operator()(V acc, int64_t row, int64_t column, int64_t width) const {",
            *body,
            "}};",
        ]
    )
