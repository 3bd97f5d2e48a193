"""What is computed at one entry or row, as a graph in which equal parts are one object.

The passes, the optimizers' rules and attention all build it. `program.py` puts it in order for a kernel.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partialmethod
from typing import Any, NamedTuple

from sparse_dispatch.lowering.ir.operations import SUM_WIDTH


class Layout(NamedTuple):
    """How the elements of a row, in their order, are seen; see Note [Edge programs]."""

    heads: Any  # these two may be symbols
    width: Any


class Load(NamedTuple):
    """In a pass, the source is a node, and the place may be an index of the graph."""

    source: Any
    place: Any = None
    layout: Layout = Layout(1, 1)


@dataclass(frozen=True, eq=False)
class Expression:
    graph: "Expressions" = field(repr=False)
    operation: str
    arguments: tuple["Term", ...] = ()
    load: Load | None = None

    @cached_property
    def parts(self) -> dict["Expression", None]:
        """Each after its own arguments, and itself last."""
        return {part: None for a in self.arguments for part in parts_of(a)} | {self: None}

    @cached_property
    def is_wide(self) -> bool:
        if self.load:
            return bool(self.load.layout.width != 1)
        return self.operation != SUM_WIDTH and any(map(is_wide, self.arguments))

    def apply(self, operation: str, *others: "Term") -> Any:
        return self.graph.apply(operation, self, *others)

    def _reflected(self, operation: str, other: float) -> Any:
        return self.graph.apply(operation, other, self)

    __add__, __radd__ = partialmethod(apply, "add"), partialmethod(_reflected, "add")
    __sub__, __rsub__ = partialmethod(apply, "sub"), partialmethod(_reflected, "sub")
    __mul__, __rmul__ = partialmethod(apply, "mul"), partialmethod(_reflected, "mul")
    __truediv__, __neg__ = partialmethod(apply, "div"), partialmethod(apply, "neg")
    maximum, sqrt = partialmethod(apply, "maximum"), partialmethod(apply, "sqrt")


Term = Expression | float


@dataclass
class Expressions:
    _known: dict[Hashable, Expression] = field(default_factory=dict)

    def load(self, *fields: Any) -> Expression:
        load = Load(*fields)
        return self._known.setdefault(load, Expression(self, "load", (), load))

    def apply(self, operation: str, *arguments: Term) -> Term:
        if operation == "mul" and 1.0 in arguments:
            return arguments[arguments[0] == 1.0]
        if operation == "where" and isinstance(arguments[0], float):
            return arguments[1 if arguments[0] else 2]
        key = operation, *(a if isinstance(a, Expression) else repr(a) for a in arguments)
        return self._known.setdefault(key, Expression(self, operation, arguments))

    def product(self, number: float, factors: Counter[Expression]) -> Term:
        """The inverse of `factors_of`. The narrow factors come first, as they cost least."""
        result: Term = number
        for factor, power in sorted(factors.items(), key=lambda item: item[0].is_wide):
            for _ in range(abs(power)):
                result = self.apply("mul" if power > 0 else "div", result, factor)
        return result

    def moved(self, term: Term, old: Any, new: Any) -> Term:
        """With its loads at one place made at another."""
        if not isinstance(term, Expression):
            return term
        if term.load:
            return self.load(*term.load._replace(place=new)) if term.load.place == old else term
        return self.apply(term.operation, *(self.moved(a, old, new) for a in term.arguments))


def in_order(
    terms: Iterable[Term], is_given: Callable[[Expression], bool] | None = None
) -> Iterator[Expression]:
    """Their parts, each after its arguments. A chain of layers is too long for recursion."""
    seen, pending = set(), [(term, False) for term in reversed(list(terms))]
    while pending:
        term, is_done = pending.pop()
        if not isinstance(term, Expression):
            continue
        if is_done:
            yield term
        elif term not in seen and not (is_given and is_given(term)):
            seen.add(term)
            pending += [(term, True), *((a, False) for a in reversed(term.arguments))]


def parts_of(term: Term) -> dict[Expression, None]:
    return term.parts if isinstance(term, Expression) else {}


def is_wide(term: Term) -> bool:
    return isinstance(term, Expression) and term.is_wide


def is_load(term: Term) -> bool:
    return isinstance(term, Expression) and term.load is not None


def arguments_if(term: Term, operation: str) -> tuple[Term, ...]:
    return term.arguments if isinstance(term, Expression) and term.operation == operation else ()


def loads_of(term: Term) -> list[Load]:
    return [part.load for part in parts_of(term) if part.load]


def dots_of(term: Term) -> list[Expression]:
    return [part for part in parts_of(term) if part.operation == SUM_WIDTH]


def factors_of(term: Term, power: int = 1) -> tuple[float, Counter[Expression]]:
    """A number, and the power of each other factor. The roundings of narrow values are left out."""
    if not isinstance(term, Expression):
        return (term**power if term else math.nan), Counter()
    rounds = term.operation.startswith("to_") and not term.is_wide
    if term.operation not in ("mul", "div", "neg") and not rounds:
        return 1.0, Counter({term: power})
    number, factors = -1.0 if term.operation == "neg" else 1.0, Counter[Expression]()
    for position, argument in enumerate(term.arguments):
        more = factors_of(argument, -power if position and term.operation == "div" else power)
        number *= more[0]
        factors.update(more[1])
    return number, factors
