"""Gives each size that depends on the data a node of its own, before the graph is partitioned.

Inductor's fault: backward may know such a size only as part of another, like 2 * u0. The partitioner hands it
u0 only if some node stands for that, and the generated code otherwise names a variable that does not exist.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes, free_unbacked_symbols

from sparse_dispatch.lowering.passes.edges.forms import is_incoming_gradient
from sparse_dispatch.lowering.torch_internals import ASSERT_SCALAR, leaves, merged_repeats, rename_size

_MARK = "sparse_names_size"


def _in_order_made(size: Any) -> list[Any]:
    return sorted(free_unbacked_symbols(size), key=lambda symbol: (len(symbol.name), symbol.name))


def _sizes_in(node: Node) -> list[Any]:
    values = leaves(node.meta.get("val"))
    return [size for x in values for size in (x.shape if isinstance(x, Tensor) else [x])]


def _size_as(node: Node, twin: Node) -> None:
    """The two are known to have the same sizes, perhaps under other symbols."""
    for size, wanted in zip(_sizes_in(node), _sizes_in(twin), strict=True):
        if isinstance(size, torch.SymInt) and isinstance(wanted, torch.SymInt):
            names = dict(zip(_in_order_made(size), _in_order_made(wanted), strict=False))
            if names and size.node.expr.xreplace(names) == wanted.node.expr:
                for old, new in names.items():
                    rename_size(size, old, new)


def _size_repeats_alike(graph: Graph) -> None:
    """The partitioner merges equal nodes, and would leave the symbols of those that it drops undefined."""
    if sum(bool(node.meta.get("unbacked_bindings")) for node in graph.nodes) < 2:
        return
    nodes = {node.name: node for node in graph.nodes}
    for kept in merged_repeats(graph).nodes:
        for before, after in zip(leaves(nodes[kept.name].args), leaves(kept.args), strict=True):
            if isinstance(before, Node) and before.name != after.name:
                _size_as(before, nodes[after.name])


def _size_gradients_as_outputs(graph: Graph) -> None:
    """An incoming gradient has its shape from an earlier trace, with other symbols for the same sizes."""
    outputs = dict(
        zip(graph.output_node().meta.get("desc", ()), leaves(graph.output_node().args), strict=False)
    )
    for node in filter(is_incoming_gradient, graph.nodes):
        if (output := outputs.get(node.meta["desc"].output)) is not None:
            _size_as(node, output)


def name_sizes(graph: Graph) -> None:
    """An assertion keeps each new node from being dropped as dead code."""
    graph.eliminate_dead_code()
    _size_repeats_alike(graph)
    _size_gradients_as_outputs(graph)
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
