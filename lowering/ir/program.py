"""An expression graph in the order in which a kernel computes it, and its verifier.

A program is text, so that it can be an operator's argument and be read in a graph:

    t0 = mul(x0[i], x1[j]); t1 = relu(t0); return sum(t1)

Its dialect says what it may read, do and return. Only verified programs reach the generated code.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.expressions import Expression, Term, in_order
from sparse_dispatch.lowering.ir.operations import (
    COUNTED,
    OPERATIONS,
    POINTWISE,
    PRODUCT,
    SUM_GROUPS,
    width_of,
)
from sparse_dispatch.lowering.torch_internals import surely

Argument = str | float
ITSELF = ""  # the kind of a result that is just a value
WHOLE = "0"  # the place of an operand that is the same for every entry


class Step(NamedTuple):
    operation: str
    arguments: tuple[Argument, ...]

    def __str__(self) -> str:
        arguments = ", ".join(map(str, self.arguments))
        return arguments if self.operation == ITSELF else f"{self.operation}({arguments})"


class Read(NamedTuple):
    operand: int
    place: str
    headed: bool

    def __str__(self) -> str:
        return f"x{self.operand}[{self.place}{',h' * self.headed}]"


class Shape(NamedTuple):
    headed: bool
    width: int

    def columns(self, heads: int) -> int:
        return self.width * heads if self.headed else self.width


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    wide = [shape.width for shape in shapes if not surely(shape.width == 1)]
    return Shape(any(shape.headed for shape in shapes), wide[0] if wide else 1)


def _fit(step: Step, widths: list[int]) -> bool:
    if not all(type(width) is int for width in widths):
        return True
    if step.operation in POINTWISE:
        return len(set(widths) - {1}) <= 1
    if step.operation == PRODUCT:
        return widths[1] % widths[0] == 0
    return step.operation != SUM_GROUPS or widths[0] % int(step.arguments[1]) == 0


# Compared by identity, which is quick to hash: a dialect returns one object for one text.
@dataclass(frozen=True, eq=False)
class Program:
    reads: dict[str, Read]
    steps: dict[str, Step]
    results: tuple[Step, ...]

    def __str__(self) -> str:
        return _text_of(self.steps, self.results)

    @functools.cached_property
    def terms(self) -> tuple[Argument, ...]:
        """What each result is taken of."""
        return tuple(result.arguments[0] for result in self.results)

    @property
    def is_map(self) -> bool:
        return self.results[0].operation == "each"

    @property
    def score(self) -> Argument | None:
        return self.terms[0] if self.results[0].operation == "peak" else None

    @functools.cached_property
    def without_heads(self) -> "Program":
        """The same program, if there is one head."""
        reads = {name: read._replace(headed=False) for name, read in self.reads.items()}
        return Program(reads, self.steps, self.results)

    def shapes(self, widths: Sequence[int]) -> dict[Argument, Shape]:
        """Of every value, given the width of each operand."""
        shapes: dict[Argument, Shape] = {
            name: Shape(read.headed, widths[read.operand]) for name, read in self.reads.items()
        }
        for name, step in self.steps.items():
            given = [shapes.setdefault(a, Shape(False, 1)) for a in step.arguments]
            if not _fit(step, own := [shape.width for shape in given]):
                raise ValueError(f"program: {step} cannot take the widths {own}")
            shape = _broadcast(given)
            shapes[name] = shape._replace(width=width_of(*step, own, shape.width))
        for term in self.terms:
            shapes.setdefault(term, Shape(False, 1))
        return shapes

    def result_shapes(self, shapes: dict[Argument, Shape]) -> list[Shape]:
        score = [] if self.score is None else [shapes[self.score]]
        return [_broadcast([shapes[term], *score]) for term in self.terms]

    def needed_for(self, values: Iterable[Argument], within: Iterable[Argument] | None = None) -> list[str]:
        """The reads and steps that these values come from, in order; only through those `within`."""
        allowed, found = None if within is None else set(within), set(values)
        for name in reversed(self.steps):
            if name in found and (allowed is None or name in allowed):
                found.update(self.steps[name].arguments)
        names = [*self.reads, *self.steps]
        return [name for name in names if name in found and (allowed is None or name in allowed)]

    def evaluate(
        self, wanted: Sequence[Argument], read: Callable[[str], Tensor], unit: Tensor
    ) -> list[Tensor]:
        """The reference. `unit` has one element, and the dtype, device and dimensions of every value."""
        values: dict[Argument, Tensor] = {}

        def value(a: Argument) -> Tensor:
            return values[a] if isinstance(a, str) else torch.full_like(unit, a)

        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            for name in self.needed_for(wanted):
                if name in self.reads:
                    values[name] = read(name).to(unit.dtype)
                    continue
                operation, (first, *others) = self.steps[name]
                inputs = others if operation in COUNTED else map(value, others)
                values[name] = OPERATIONS[operation].reference(value(first), *inputs).to(unit.dtype)
        return [value(a) for a in wanted]


def _text_of(steps: Mapping[str, Step], results: Iterable[Step]) -> str:
    return "; ".join(
        [*(f"{name} = {step}" for name, step in steps.items()), f"return {', '.join(map(str, results))}"]
    )


def text_of(results: Sequence[tuple[str, Sequence[Term]]], read: Callable[[Expression], str | None]) -> str:
    """Each result is a kind and its arguments. `read` names what comes from memory, as every load does."""
    names: dict[Term, Argument] = {}
    steps: dict[str, Step] = {}

    def is_read(part: Expression) -> bool:
        if part not in names and (name := read(part)):
            names[part] = name
        return part in names

    def step(operation: str, terms: Sequence[Term]) -> Step:
        return Step(operation, tuple(names.get(term, term) for term in terms))  # type: ignore[arg-type]

    for part in in_order((term for _, terms in results for term in terms), is_read):
        names[part] = name = f"t{len(steps)}"
        steps[name] = step(part.operation, part.arguments)
    return _text_of(steps, itertools.starmap(step, results))


def numbered_text_of(results: Sequence[tuple[str, Sequence[Term]]]) -> str:
    """For loads whose source is the number of an operand, and whose place is a letter."""
    return text_of(results, lambda x: x.load and str(Read(*x.load[:2], x.load.layout.heads != 1)))


@dataclass(frozen=True, eq=False)
class Dialect:
    name: str
    reads: str  # a pattern, which may have the groups `operand`, `place` and `headed`
    operations: Collection[str]
    results: Mapping[str, int]  # how many arguments each kind takes
    together: str = ".*"  # a pattern for the kinds of a program's results, each followed by a space
    returns_numbers: bool = True

    def _problem(self, program: Program) -> str | None:
        arities = {name: OPERATIONS[name].arity for name in self.operations}
        steps = [(step, arities) for step in program.steps.values()]
        for step, known in [*steps, *((result, self.results) for result in program.results)]:
            operation, arguments = step
            if known.get(operation) != len(arguments):
                return f"cannot read {str(step)!r}"
            if operation in COUNTED and not (
                isinstance(n := arguments[1], float) and n.is_integer() and n > 0
            ):
                return f"{step} needs a positive count"
            if operation == PRODUCT and getattr(program.reads.get(str(arguments[1])), "place", None) != WHOLE:
                return f"{step} needs a matrix that all entries share"
        if not self.returns_numbers and any(type(a) is float for _, terms in program.results for a in terms):
            return "a result must be of a read or a step"
        kinds = "".join(f"{result.operation} " for result in program.results)
        return None if re.fullmatch(self.together, kinds) else f"no kernel has the results {kinds.strip()}"

    @functools.cache  # noqa: B019  (the dialects last anyway)
    def parse(self, text: str) -> Program:
        reads: dict[str, Read] = {}
        steps: dict[str, Step] = {}

        def argument(word: str) -> Argument:
            if match := re.fullmatch(self.reads, word):
                found = match.groupdict()
                reads[word] = Read(
                    int(found.get("operand") or 0), found.get("place", ""), bool(found.get("headed"))
                )
            elif word not in steps and not re.fullmatch(r"-?(inf|nan|\d[\d.e+-]*)", word):
                raise ValueError(f"{self.name}: cannot read {word!r}")
            return word if word in reads or word in steps else float(word)

        def step(call: str) -> Step:
            match = re.fullmatch(r"(\w+)\((.*)\)", call)
            operation, arguments = match.groups() if match else (ITSELF, call)
            return Step(operation, tuple(map(argument, arguments.split(", "))))

        *lines, last = text.split("; ")
        for i, line in enumerate(lines):
            steps[f"t{i}"] = step(line.removeprefix(f"t{i} = "))
        results = re.split(r", (?![^(]*\))", last.removeprefix("return "))
        program = Program(reads, steps, tuple(map(step, results)))
        if problem := self._problem(program):
            raise ValueError(f"{self.name}: {problem}")
        return program
