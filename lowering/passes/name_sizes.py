"""Gives each size that depends on the data a node of its own, before forward and backward are parted.

Backward may know such a size only as part of another, like 2 * u0. The partitioner hands it u0 only if some
node stands for that, and the generated code otherwise names a variable that does not exist.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes, free_unbacked_symbols

from sparse_dispatch.lowering.torch_internals import ASSERT_SCALAR

_MARK = "sparse_names_size"


def name_sizes(graph: Graph) -> None:
    """An assertion keeps each new node from being dropped as dead code."""
    graph.eliminate_dead_code()
    named = set(find_symbol_binding_fx_nodes(graph))
    for node in list(graph.nodes):
        value = node.meta.get("val")
        for dim, size in enumerate(
            value.shape if isinstance(value, Tensor) and node.op == "call_function" else ()
        ):
            symbols = free_unbacked_symbols(size)
            if symbols and size.node.expr in symbols and not symbols <= named:  # type: ignore[attr-defined]
                named |= symbols
                with graph.inserting_before(node.next):
                    name = graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
                    holds = graph.call_function(operator.ge, (name, 0))
                    kept = graph.call_function(ASSERT_SCALAR, (holds, "a size is negative"))
                name.meta["val"], holds.meta["val"], kept.meta["val"] = size, size >= 0, None
                name.meta |= {"unbacked_bindings": {size.node.expr: ()}, _MARK: True}  # type: ignore[attr-defined]


def unmark_sizes(graph: Graph) -> None:
    """From torch 2.14 the partitioner wants such a node to bind the size. Inductor fails on it."""
    for node in graph.nodes:
        if node.meta.pop(_MARK, False):
            node.meta.pop("unbacked_bindings", None)
