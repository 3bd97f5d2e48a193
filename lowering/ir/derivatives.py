"""The derivative of each operation, for the backward programs that no ATen graph supplies."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparse_dispatch.lowering.ir.expressions import Expression, Term, in_order, is_wide, loads_of
from sparse_dispatch.lowering.ir.operations import POINTWISE, SUM_WIDTH


def _of_extreme(g: Any, y: Any, a: Term, b: Term) -> tuple[Term, ...]:
    """A tie shares the gradient, as in torch."""
    first, second = y.apply("eq", a), y.apply("eq", b)
    return g * first / (first + second), g * second / (first + second)


# From the result's gradient, the result and the arguments, to each argument's. Comparisons have none.
DERIVATIVES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -g * y / b),
    "maximum": _of_extreme,
    "minimum": _of_extreme,
    "where": lambda g, y, c, a, b: (None, c.apply("where", g, 0.0), c.apply("where", 0.0, g)),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * (a.apply("gt", 0.0) - a.apply("lt", 0.0)),),
    "relu": lambda g, y, a: (y.apply("where", g, 0.0),),
    "exp": lambda g, y, a: (g * y,),
    "expm1": lambda g, y, a: (g * (y + 1.0),),
    "log": lambda g, y, a: (g / a,),
    "log1p": lambda g, y, a: (g / (a + 1.0),),
    "erf": lambda g, y, a: (g * (-a * a).apply("exp") * (2 / math.sqrt(math.pi)),),
    "tanh": lambda g, y, a: (g * (1.0 - y * y),),
    "sqrt": lambda g, y, a: (g / (y * 2.0),),
    "sigmoid": lambda g, y, a: (g * y * (1.0 - y),),
    "sin": lambda g, y, a: (g * a.apply("cos"),),
    "cos": lambda g, y, a: (-g * a.apply("sin"),),
    **{name: lambda g, y, a: (g,) for name in (SUM_WIDTH, *POINTWISE) if name.startswith(("to_", "sum_"))},
}


def gradients(seeds: Mapping[Expression, Expression], inputs: Sequence[Expression]) -> list[Term]:
    """At one entry, of the sum of each expression times its seed."""
    parts, varying = list(in_order(seeds)), set(inputs)
    for part in parts:
        if not varying.isdisjoint(part.arguments):
            varying.add(part)
    found: dict[Any, Any] = dict(seeds)
    for part in reversed(parts):
        if part not in found or part.operation not in DERIVATIVES:
            continue
        terms: Any = DERIVATIVES[part.operation](found[part], part, *part.arguments)
        for argument, term in zip(part.arguments, terms, strict=True):
            if term is not None and argument in varying:
                if part.is_wide and not is_wide(argument):  # it was broadcast
                    width = next(x.layout.width for x in loads_of(part) if x.layout.width != 1)
                    term = term.apply(SUM_WIDTH) if is_wide(term) else term * float(width)
                found[argument] = found[argument] + term if argument in found else term
    return [found.get(x, 0.0) for x in inputs]
