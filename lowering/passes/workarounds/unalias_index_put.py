"""Gives index_put a target of its own, where that is also its index or its values.

before:  z = full(0); y = index_put(z, [z], x)
after:   z = full(0); y = index_put(clone(z), [z], x)

Inductor's fault: it would write into `z` while it reads it. Merging equal constants makes such graphs.
"""

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.passes.edges.forms import storages_of
from sparse_dispatch.lowering.torch_internals import leaves

aten = torch.ops.aten


def unalias_index_put(graph: Graph) -> None:
    for put in graph.find_nodes(op="call_function", target=aten.index_put.default):
        target, *reads = (x for x in leaves(put.args) if isinstance(x, Node))
        if any(storages_of(x) & storages_of(target) for x in reads):
            with graph.inserting_before(put), target.meta["val"].fake_mode:
                copy = graph.call_function(aten.clone.default, (target,))
                copy.meta["val"] = target.meta["val"].clone()
            put.update_arg(0, copy)
