"""Pointwise programs that a kernel runs on its sums before it stores them.

A program is text, so that it can be an operator's argument and be read in a graph:

    t0 = add(acc, x0); t1 = relu(t0); t2 = le(t1, 0.0); return t1, t2

`acc` is the sum, and `x0`, `x1`, ... are operands that broadcast to it. Every value has the accumulation
dtype; truth values are 0 and 1. A result is cast to its output's dtype when it is stored.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Argument = str | float


def _rounding(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda a: a.to(dtype)


# The reference of each operation. csrc/pointwise.h and kernels/triton/pointwise.py define the same names.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{name: getattr(torch, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "relu")},
    **{name: getattr(torch, name) for name in ("exp", "expm1", "log", "erf", "tanh", "sqrt", "sigmoid")},
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "to_float32": _rounding(torch.float32),
    "to_float16": _rounding(torch.float16),
    "to_bfloat16": _rounding(torch.bfloat16),
}


class Step(NamedTuple):
    operation: str
    arguments: tuple[Argument, ...]


# Compared by identity, which is quick to hash: parse() returns one object for one text.
@dataclass(frozen=True, eq=False)
class Epilogue:
    steps: tuple[Step, ...]
    results: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"t{i} = {name}({', '.join(map(str, args))})" for i, (name, args) in enumerate(self.steps)]
        return "; ".join([*lines, f"return {', '.join(self.results)}"])

    def evaluate(self, acc: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        values = {"acc": acc} | {f"x{i}": x.to(acc.dtype) for i, x in enumerate(operands)}
        for i, (name, arguments) in enumerate(self.steps):
            inputs = [values[a] if isinstance(a, str) else acc.new_tensor(a) for a in arguments]
            values[f"t{i}"] = OPERATIONS[name](*inputs).to(acc.dtype)
        return [values[name] for name in self.results]


def _parse_argument(text: str) -> Argument:
    return text if re.fullmatch(r"acc|[tx]\d+", text) else float(text)


@functools.cache
def parse(text: str) -> Epilogue:
    """The inverse of str(). Only known operations and well-formed names reach the generated code."""
    *lines, last = text.split("; ")
    steps = []
    for i, line in enumerate(lines):
        match = re.fullmatch(rf"t{i} = (\w+)\((.*)\)", line)
        if not match or match[1] not in OPERATIONS:
            raise ValueError(f"epilogue: cannot read the step {line!r}")
        steps.append(Step(match[1], tuple(map(_parse_argument, match[2].split(", ")))))
    if not re.fullmatch(r"return (acc|t\d+)(, (acc|t\d+))*", last):
        raise ValueError(f"epilogue: cannot read the results {last!r}")
    return Epilogue(tuple(steps), tuple(last.removeprefix("return ").split(", ")))


IDENTITY = parse("return acc")
