"""Finds the softmax among a graph's reductions, and simplifies its derivative."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from sparse_dispatch.lowering.ir.edge_program import ENTRY
from sparse_dispatch.lowering.ir.expressions import (
    Expression,
    Expressions,
    Term,
    arguments_if,
    factors_of,
    loads_of,
    parts_of,
)
from sparse_dispatch.lowering.ir.operations import SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE
from sparse_dispatch.lowering.passes.edges.planned import Kernel, Result


class Softmax(NamedTuple):
    """`weighted` is the sum by it that its kernel also computes, as the graph has that."""

    kernel: Kernel
    power: Expression  # exp(score - peak)
    weighted: Result | None


def _addend_to(total: Expression, denominator: Expression) -> float | None:
    """What a denominator adds to the total, which is at least 1."""
    if denominator is total:
        return 0.0
    for operation in ("add", "maximum"):
        arguments = arguments_if(denominator, operation)
        if arguments and arguments[0] is total and isinstance(number := arguments[1], float):
            return number if operation == "add" else 0.0 if number <= 1 else None
    return None


def _as_weighted(
    expressions: Expressions, sum_: Result, power: Expression, total: Expression
) -> Result | None:
    number, factors = factors_of(sum_.term)
    if factors.pop(power, 0) != 1 or not math.isfinite(number):
        return None
    for denominator, exponent in factors.items():
        if exponent == -1 and (addend := _addend_to(total, denominator)) is not None:
            del factors[denominator]
            term = expressions.product(number, factors)
            return dataclasses.replace(sum_, kind="weighted", term=term, constant=addend)
    return None


def softmax_of(
    expressions: Expressions, peak: Result, sums: Sequence[Result], independent: Callable[[Kernel], bool]
) -> Softmax | None:
    """`peak` is a narrow maximum. `sums` holds every way to see each sum by its index."""
    assert peak.index is not None
    shifted = expressions.apply("sub", peak.term, expressions.load(peak.node, peak.index, peak.layout))
    power = expressions.apply("exp", shifted)
    if not (total := next((result for result in sums if result.term is power), None)):
        return None
    assert isinstance(power, Expression)
    kernel = [
        dataclasses.replace(peak, kind="peak"),
        dataclasses.replace(total, kind="total", term=peak.term),
    ]
    for sum_ in sums:
        weighted = _as_weighted(
            expressions, sum_, power, expressions.load(total.node, peak.index, peak.layout)
        )
        if weighted and independent([*kernel, weighted]):
            return Softmax([*kernel, weighted], power, sum_)
    return Softmax(kernel, power, None)


def _same_for_the_row(factors: Iterable[Term], result: Result) -> bool:
    return all(load.place in (result.index, WHOLE) for factor in factors for load in loads_of(factor))


def from_output(expressions: Expressions, result: Result, softmax: Softmax) -> Result | None:
    """The sum over a row of alpha * dot(g[row], v) is dot(g[row], out[row]), which visits no entry."""
    out, (_, total, *_) = softmax.weighted, softmax.kernel
    if not out or (result.kind, result.index, result.layout) != ("sum", total.index, total.layout):
        return None
    if result.start or result.over_all_rows or softmax.power not in parts_of(result.term):
        return None
    number, factors = factors_of(result.term)
    dots = [factor for factor in factors if factor.operation == SUM_WIDTH and factors[factor] == 1]
    if len(dots) != 1:
        return None
    del factors[dots[0]]
    (inner_number, inner), (out_number, out_factors) = factors_of(dots[0].arguments[0]), factors_of(out.term)
    factors.update(inner)
    factors.subtract(out_factors)
    number *= inner_number / out_number if out_number else math.nan
    wide, narrow = (
        Counter({f: n for f, n in factors.items() if n and f.is_wide == w}) for w in (True, False)
    )
    widths = {load.layout.width for load in loads_of(dots[0])} - {1}
    if not (math.isfinite(number) and _same_for_the_row([*wide, *narrow], result)) or widths != {
        out.layout.width
    }:
        return None
    assert result.index is not None
    wide[expressions.load(out.node, result.index, out.layout)] += 1
    term = expressions.apply(
        "mul",
        expressions.product(number, narrow),
        expressions.apply(SUM_WIDTH, expressions.product(1.0, wide)),
    )
    term = expressions.apply("where", expressions.load(total.node, result.index, total.layout), term, 0.0)
    term = expressions.moved(term, result.index, ENTRY)
    return dataclasses.replace(result, kind="each", term=term, nnz=result.index.size, index=None)
