"""Keeps backward from reading an input that forward overwrites, or indices that the user may refill.

before:  y = mul(index(x, ids), w); copy_(x, new)
after:   old = clone(x); y = mul(index(old, ids), w); copy_(x, new)

Inductor's fault: its partitioner takes inputs to be free, and would compute `index(x, ids)` again in
backward, from the new values. It may not compute the copy again. If it does not save it either, the copy
is dropped.
"""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.passes.edges.forms import (
    is_backward,
    is_tensor,
    returned_storages,
    storages_of,
    value_of,
)
from sparse_dispatch.lowering.primitives import prepare

aten = torch.ops.aten
_COPY = "keeps_an_input"


def _keep(graph: Graph, x: Node, start: Node) -> None:
    with graph.inserting_before(start), x.meta["val"].fake_mode:
        old = graph.call_function(aten.clone.default, (x,))
        old.meta = {"val": x.meta["val"].clone(), "recompute": CheckpointPolicy.MUST_SAVE, _COPY: True}
    for user in list(x.users):
        if (
            user is not old
            and user.op != "output"
            and not (user.target is aten.copy_.default and user.args[0] is x)
        ):
            user.replace_input_with(x, old)


def _index_inputs(graph: Graph) -> list[Node]:
    """Those that the indices of our kernels come from."""
    found = dict.fromkeys(graph.find_nodes(op="call_function", target=prepare.OPERATOR))
    for node in reversed(graph.nodes):
        if node in found:
            found |= {
                x: None for x in node.all_input_nodes if not is_tensor(x) or value_of(x).dtype in INDICES
            }
    return [node for node in found if is_tensor(node)]


def keep_overwritten(graph: Graph) -> None:
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    inputs = [write.all_input_nodes[0] for write in writes if not is_backward(write)]
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for x in dict.fromkeys(inputs + _index_inputs(graph)):
        if x.op == "placeholder":
            _keep(graph, x, start)


def drop_unsaved_copies(forward: Graph) -> None:
    """Inductor in torch 2.16 keeps any copy of an overwritten input, though it may be a whole table."""
    returned = returned_storages(forward)
    for old in forward.find_nodes(op="call_function", target=aten.clone.default):
        x = old.all_input_nodes[0]
        # A view of the copy still names the storage of the input.
        if _COPY in old.meta and returned.isdisjoint(storages_of(old) | storages_of(x)):
            old.replace_all_uses_with(x)
            forward.erase_node(old)
