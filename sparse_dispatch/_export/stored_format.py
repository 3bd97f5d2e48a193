"""The version of the operators in an exported program.

Note [Stored operators]
A saved program names our operators, and holds the texts of its edge programs and epilogues. So a schema may
only gain arguments with defaults, and a text keeps its meaning. Any other change needs a new operator, and a
new `VERSION` if older releases would misread it. tests/saved/programs_1 holds us to that.
"""

import importlib
import pkgutil

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering import primitives
from sparse_dispatch.lowering.cost.formula import Cost, cost_of
from sparse_dispatch.lowering.primitives.library import define

VERSION = 1

for _module in pkgutil.iter_modules(primitives.__path__):  # only the passes import some of them
    importlib.import_module(f"{primitives.__name__}.{_module.name}")


def require_version(version: int) -> None:
    if version > VERSION:
        raise ValueError(f"this program was exported in format {version}; upgrade sparse_dispatch to use it")


REQUIRE_FORMAT = define("require_format(int version) -> ()", require_version, require_version)
torch.fx.node.has_side_effect(REQUIRE_FORMAT)
cost_of(REQUIRE_FORMAT)(lambda *_: Cost(0, 0))


def mark(graph: Graph) -> None:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        graph.call_function(REQUIRE_FORMAT, (VERSION,)).meta["val"] = None


def marks_in(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=REQUIRE_FORMAT))
