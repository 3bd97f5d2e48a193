"""What is computed at one entry, as a graph in which equal parts are one object."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch.fx import Node

from sparse_dispatch.lowering.ir.edge_program import AXES, SUM_WIDTH, WHOLE, Read, text_of
from sparse_dispatch.lowering.ir.epilogue import Step
from sparse_dispatch.lowering.passes.edges.forms import Index, Size

Place = Index | str  # or ENTRY, or WHOLE


class Layout(NamedTuple):
    """How the elements of a row, in their order, are seen; see Note [Edge programs]."""

    heads: Size
    width: Size


class Load(NamedTuple):
    source: Node
    place: Place
    layout: Layout


@dataclass(frozen=True, eq=False)
class Expression:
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


Term = Expression | float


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


def indices_of(term: Term) -> list[Index]:
    return list({load.place: None for load in loads_of(term) if isinstance(load.place, Index)})


def dots_of(term: Term) -> list[Expression]:
    return [part for part in parts_of(term) if part.operation == SUM_WIDTH]


def gathers_rows(term: Term) -> bool:
    return any(isinstance(load.place, Index) and load.layout.width != 1 for load in loads_of(term))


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


@dataclass
class Expressions:
    _known: dict[Hashable, Expression] = field(default_factory=dict)

    def load(self, source: Node, place: Place, layout: Layout) -> Expression:
        load = Load(source, place, layout)
        return self._known.setdefault(load, Expression("load", (), load))

    def apply(self, operation: str, *arguments: Term) -> Term:
        if operation == "mul" and 1.0 in arguments:
            return arguments[arguments[0] == 1.0]
        if operation == "where" and isinstance(arguments[0], float):
            return arguments[1 if arguments[0] else 2]
        key = operation, *(a if isinstance(a, Expression) else repr(a) for a in arguments)
        return self._known.setdefault(key, Expression(operation, arguments))

    def product(self, number: float, factors: Counter[Expression]) -> Term:
        """The inverse of `factors_of`. The narrow factors come first, as they cost least."""
        result: Term = number
        for factor, power in sorted(factors.items(), key=lambda item: item[0].is_wide):
            for _ in range(abs(power)):
                result = self.apply("mul" if power > 0 else "div", result, factor)
        return result

    def moved(self, term: Term, old: Place, new: Place) -> Term:
        if not isinstance(term, Expression):
            return term
        if term.load:
            return self.load(*term.load._replace(place=new)) if term.load.place == old else term
        return self.apply(term.operation, *(self.moved(a, old, new) for a in term.arguments))


@dataclass(eq=False)
class Result:
    """A node whose value a kernel computes."""

    node: Node
    kind: str
    term: Term
    layout: Layout
    acc: torch.dtype
    nnz: Size
    index: Index | None = None
    constant: float | None = None
    nodes: frozenset[Node] = frozenset()  # those whose work it takes in
    covered: frozenset[Node] = frozenset()  # of these, the tensors of entries x width
    start: Node | None = None  # is added
    over_all_rows: bool = False  # the node is the sum of the rows

    @property
    def inputs(self) -> list[Node]:
        indices = [*indices_of(self.term), *filter(None, [self.index])]
        starts = [self.start] if self.start else []
        return [*(load.source for load in loads_of(self.term)), *(index.node for index in indices), *starts]


Kernel = list[Result]


def axes_of(kernel: Kernel) -> list[Index]:
    rows = [kernel[0].index] if kernel[0].index else []
    return list(dict.fromkeys([*rows, *(index for result in kernel for index in indices_of(result.term))]))


def program_of(kernel: Sequence[Result], axes: Sequence[Index]) -> tuple[str, list[Node]]:
    """The text, and its operands."""
    operands: dict[tuple[Node, Layout, bool], int] = {}
    names: dict[Expression, str] = {}
    steps: list[Step] = []

    def step(operation: str, *terms: Term | None) -> Step:
        return Step(
            operation, tuple(names[a] if isinstance(a, Expression) else a for a in terms if a is not None)
        )

    for part in {part: None for result in kernel for part in parts_of(result.term)}:
        if part.load:
            source, place, layout = part.load
            number = operands.setdefault((source, layout, place == WHOLE), len(operands))
            letter = AXES[axes.index(place)] if isinstance(place, Index) else place
            names[part] = str(Read(number, letter, layout.heads != 1))
        else:
            names[part] = f"t{len(steps)}"
            steps.append(step(part.operation, *part.arguments))
    results = [step(result.kind, result.term, result.constant) for result in kernel]
    return text_of(steps, results), [source for source, *_ in operands]
