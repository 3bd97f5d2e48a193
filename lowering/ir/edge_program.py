"""Programs that a kernel runs on each entry of a pattern, in place of tensors of entries x width.

Note [Edge programs]
A program is text, as an epilogue is, and has the same operations:

    t0 = mul(x0[i,h], x1[j,h]); t1 = sum_width(t0); return peak(t1, 0.0), total(t1), weighted(x2[j,h], 0.0)

Each value is heads x width, and broadcasts where either is 1. A value of width 1 is called narrow.
`x0[j]` is the row of operand 0 at the entry's id in index j, `x0[e]` is the entry's own row, and `x0[0]` is
all of the operand. With `,h` that row is split into the heads; without, they share it.

A result is one of these, over the entries that have the same id in index i:

    sum(a), mean(a)           zero if there are none
    max(a, c), min(a, c)      c if there are none
    peak(s, c), total(s)      of narrow scores: the greatest, and the sum of exp(s - peak)
    weighted(a, c)            the sum of a * exp(s - peak) / (total + c), in the same pass as those two

or else all results are `each(a)`: a narrow value for every entry. The results that are not narrow have one
width. The same steps give the same bits in every program, so that backward can compare what it recomputes.
"""

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparse_dispatch.lowering.ir.epilogue import OPERATIONS, Argument, Step
from sparse_dispatch.lowering.torch_internals import surely

AXES = "ijklmnopqr"
ROW, ENTRY, WHOLE = "i", "e", "0"
SUM_WIDTH = "sum_width"

# Of the results that are no sums: what each starts from, and the operation that takes in a term.
IDENTITY_OF = {"max": -math.inf, "peak": -math.inf, "min": math.inf}
COMBINED_BY = {"max": "maximum", "peak": "maximum", "min": "minimum"}

_RESULTS = ("sum", "mean", "max", "min", "peak", "total", "weighted", "each")
_READ = re.compile(rf"x(\d+)\[([{AXES}{ENTRY}{WHOLE}])(,h)?\]")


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


# Compared by identity: parse() returns one object for one text.
@dataclass(frozen=True, eq=False)
class EdgeProgram:
    reads: dict[str, Read]
    steps: dict[str, Step]
    results: tuple[Step, ...]

    @property
    def is_map(self) -> bool:
        return self.results[0].operation == "each"

    @property
    def score(self) -> Argument | None:
        return self.results[0].arguments[0] if self.results[0].operation == "peak" else None

    @functools.cached_property
    def without_heads(self) -> "EdgeProgram":
        """The same program, if there is one head."""
        reads = {name: read._replace(headed=False) for name, read in self.reads.items()}
        return EdgeProgram(reads, self.steps, self.results)

    def shapes(self, widths: Sequence[int]) -> dict[Argument, Shape]:
        """Of every value, given the width of each operand."""
        shapes: dict[Argument, Shape] = {
            name: Shape(read.headed, widths[read.operand]) for name, read in self.reads.items()
        }
        for name, (operation, arguments) in self.steps.items():
            shape = _broadcast([shapes.setdefault(a, Shape(False, 1)) for a in arguments])
            shapes[name] = shape._replace(width=1) if operation == SUM_WIDTH else shape
        for _, arguments in self.results:
            shapes.setdefault(arguments[0], Shape(False, 1))
        return shapes

    def result_shapes(self, shapes: dict[Argument, Shape]) -> list[Shape]:
        score = [] if self.score is None else [shapes[self.score]]
        return [_broadcast([shapes[arguments[0]], *score]) for _, arguments in self.results]

    def needed_for(self, values: Iterable[Argument], within: Iterable[Argument] | None = None) -> list[str]:
        """The reads and steps that these values come from, in order; only through those `within`."""
        allowed, found = None if within is None else set(within), set(values)
        for name in reversed(self.steps):
            if name in found and (allowed is None or name in allowed):
                found.update(self.steps[name].arguments)
        names = [*self.reads, *self.steps]
        return [name for name in names if name in found and (allowed is None or name in allowed)]


def text_of(steps: Sequence[Step], results: Sequence[Step]) -> str:
    def call(step: Step) -> str:
        return f"{step.operation}({', '.join(map(str, step.arguments))})"

    lines = [f"t{i} = {call(step)}" for i, step in enumerate(steps)]
    return "; ".join([*lines, f"return {', '.join(map(call, results))}"])


@functools.cache
def parse(text: str) -> EdgeProgram:
    """Only known operations and well-formed names reach the generated code."""
    reads: dict[str, Read] = {}
    steps: dict[str, Step] = {}

    def argument(word: str) -> Argument:
        if match := _READ.fullmatch(word):
            reads[word] = Read(int(match[1]), match[2], bool(match[3]))
        return word if word in reads or word in steps else float(word)

    def step(call: str, known: Iterable[str]) -> Step:
        match = re.fullmatch(r"(\w+)\((.*)\)", call)
        if not match or match[1] not in known:
            raise ValueError(f"edge_program: cannot read {call!r}")
        return Step(match[1], tuple(map(argument, match[2].split(", "))))

    *lines, last = text.split("; ")
    for i, line in enumerate(lines):
        steps[f"t{i}"] = step(line.removeprefix(f"t{i} = "), (*OPERATIONS, SUM_WIDTH))
    results = tuple(step(call, _RESULTS) for call in re.split(r"(?<=\)), ", last.removeprefix("return ")))
    return EdgeProgram(reads, steps, results)
