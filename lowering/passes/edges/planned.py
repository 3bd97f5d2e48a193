"""The results that edge programs are planned to compute, and the text of a kernel's program."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from sparse_dispatch.lowering.ir.edge_program import AXES
from sparse_dispatch.lowering.ir.expressions import Expression, Layout, Term, loads_of
from sparse_dispatch.lowering.ir.program import WHOLE, Read, text_of
from sparse_dispatch.lowering.passes.edges.forms import Index, Size

Place = Index | str  # or ENTRY, or WHOLE


def indices_of(term: Term) -> list[Index]:
    return list({load.place: None for load in loads_of(term) if isinstance(load.place, Index)})


def gathers_rows(term: Term) -> bool:
    return any(isinstance(load.place, Index) and load.layout.width != 1 for load in loads_of(term))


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
    def key(self) -> Hashable:
        """Equal if a kernel would store the same numbers."""
        return self.kind, self.term, self.constant, self.index, self.layout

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

    def read(part: Expression) -> str | None:
        if not part.load:
            return None
        source, place, layout = part.load
        number = operands.setdefault((source, layout, place == WHOLE), len(operands))
        return str(
            Read(number, AXES[axes.index(place)] if isinstance(place, Index) else place, layout.heads != 1)
        )

    results = [(r.kind, [r.term] if r.constant is None else [r.term, r.constant]) for r in kernel]
    return text_of(results, read), [source for source, *_ in operands]
