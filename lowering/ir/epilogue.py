"""Pointwise programs that a kernel runs on its sums before it stores them.

    t0 = add(acc, x0); t1 = relu(t0); t2 = le(t1, 0.0); return t1, t2

`acc` is the sum, and `x0`, `x1`, ... are operands that broadcast to it. A result is cast to its output's
dtype when it is stored.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from sparse_dispatch.lowering.ir.operations import POINTWISE
from sparse_dispatch.lowering.ir.program import ITSELF, Dialect, Program

parse = Dialect("epilogue", r"acc|x(?P<operand>\d+)", POINTWISE, {ITSELF: 1}).parse
IDENTITY = parse("return acc")


@functools.cache
def parse_activation(text: str) -> Program:
    """An epilogue with no operand and one result."""
    program = parse(text)
    if program.reads.keys() - {"acc"} or len(program.terms) != 1:
        raise ValueError(f"activation: {text!r} must have one result, and read only acc")
    return program


def evaluate(epilogue: Program, acc: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    given = {"acc": acc} | {f"x{i}": x for i, x in enumerate(operands)}
    return epilogue.evaluate(epilogue.terms, given.__getitem__, acc.new_empty(()))
