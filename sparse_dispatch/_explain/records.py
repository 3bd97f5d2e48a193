"""What a report is made of."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sparse_dispatch.lowering.cost.formula import Cost

# Dense work that Inductor fuses, and dense work outside any graph.
GENERATED, EAGER = "inductor", "eager"


@dataclass
class Kernel:
    phase: str  # forward, backward, all-reduce or update
    name: str
    source: str
    fused: list[str]
    symbolic: Cost
    cost: Cost = field(default_factory=Cost)
    seconds: float | None = None  # measured
    calls: int = 1


class Note(NamedTuple):
    """A fallback or a graph break."""

    source: str
    cause: str
    remedy: str
