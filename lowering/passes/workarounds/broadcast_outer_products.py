"""Writes a batch of outer products as a broadcast, through which zeros can be followed.

before:  y = bmm(a, b), where a has one column
after:   y = mul(a, b)

Later releases than torch 2.11 do this themselves.
"""

import torch
from torch.fx import Graph

from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import shape_of

aten = torch.ops.aten


def broadcast_outer_products(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if shape_of(node.args[0])[2] == 1:
            with (build := Builder(graph)).before(node):
                node.replace_all_uses_with(build.like(build.call(aten.mul.Tensor, *node.args), node))
            graph.erase_node(node)
