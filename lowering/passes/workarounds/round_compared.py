"""Rounds the terms of a maximum or minimum in half precision, if they are compared with it.

before:  x = add(a, b); tied = eq(x, amax(x))
after:   x = rounded(add(a, b)); tied = eq(x, amax(x))

Inductor's fault: it rounds only what it stores. It would compare the stored maximum with terms that it
computes again, and find no winner: positions are then wrong, and gradients zero or NaN.
"""

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.passes.edges.forms import is_tensor, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST, operation_of
from sparse_dispatch.lowering.primitives.rounded import rounded

aten = torch.ops.aten

_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_PICK_A_TERM = (aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.median, aten.nanmedian)
_SCATTERS = (aten.scatter_reduce, aten.index_reduce)
_NEVER_ROUND = (aten.abs, aten.neg, aten.clone)


def _picks_a_term(node: Node) -> bool:
    operation = operation_of(node)
    return operation in _PICK_A_TERM or (operation in _SCATTERS and node.args[4] in ("amax", "amin"))


def _source_of(node: Node) -> Node:
    """The node that computes its numbers, of which it is a view or an exact copy."""
    while node.all_input_nodes and is_tensor(source := node.all_input_nodes[0]):
        widens = operation_of(node) is CAST and value_of(source).dtype in HALF and value_of(node).itemsize > 2
        if not (widens or getattr(node.target, "is_view", False) or operation_of(node) in _NEVER_ROUND):
            break
        node = source
    return node


def _round(node: Node) -> None:
    with node.graph.inserting_after(node), value_of(node).fake_mode:  # type: ignore[attr-defined]
        copy = node.graph.call_function(rounded, (node,))
        copy.meta = {key: node.meta[key] for key in ("partitioner_tag", "stack_trace") if key in node.meta}
        copy.meta["val"] = rounded(value_of(node))
    node.replace_all_uses_with(copy, lambda user: user is not copy)


def round_compared(graph: Graph) -> None:
    follow_a_pick: set[Node] = set()
    sources: dict[Node, None] = {}
    for node in graph.nodes:
        if _picks_a_term(node) or not follow_a_pick.isdisjoint(node.all_input_nodes):
            follow_a_pick.add(node)
            if operation_of(node) in _COMPARISONS and all(map(is_tensor, node.args)):
                sources |= dict.fromkeys(map(_source_of, node.args))
    for node in sources:
        if node.op == "call_function" and value_of(node).dtype in HALF and not _picks_a_term(node):
            _round(node)
