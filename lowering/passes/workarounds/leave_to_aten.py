"""Has Inductor call ATen for the few nodes that it would lower wrongly.

Inductor's faults: it writes out of bounds for a boolean `add` with `alpha`. It fails to compile `index` of an
empty tensor, a `reshape` that is empty only by its symbols, and a `bmm` whose sizes depend on the data.
Before torch 2.13 it also fails on the CPU to compile `index` of a transposed tensor.
"""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from sparse_dispatch.lowering.passes.edges.forms import is_tensor, plain, shape_of, value_of
from sparse_dispatch.lowering.torch_internals import CALLS_ATEN, hint_of

aten = torch.ops.aten


def _scales_booleans(node: Node) -> bool:
    """It would multiply them into 64-bit integers, and store those past the end of the result."""
    is_scaled = node.target is aten.add.Tensor and bool(node.kwargs.get("alpha", 1) != 1)
    return is_scaled and is_tensor(node) and value_of(node).dtype == torch.bool


def _indexes_nothing(node: Node) -> bool:
    """It refuses an empty tensor unless it knows that there are no indices, which may depend on the data."""
    return node.target is aten.index.Tensor and 0 in shape_of(node.args[0])


def _reshapes_nothing(node: Node) -> bool:
    """It fails if the new shape is empty only by the values of its symbols."""
    if node.target is not aten.reshape.default or 0 in shape_of(node):
        return False
    return 0 in map(hint_of, value_of(node.all_input_nodes[0]).shape)


def _multiplies_unknown_sizes(node: Node) -> bool:
    """It would have to know them to choose the strides of the operands."""
    return node.target is aten.bmm.default and any(
        has_free_unbacked_symbols(value_of(x).shape) for x in node.all_input_nodes
    )


def _indexes_a_transpose(node: Node) -> bool:
    """It would transpose a tile before it has read the index."""
    if node.target is not aten.index.Tensor or torch.__version__ >= "2.13":
        return False
    source = value_of(node.all_input_nodes[0])
    return source.is_cpu and 1 in map(plain, source.stride()[:-1]) and plain(source.stride(-1)) != 1


_FAULTS = (
    _indexes_a_transpose,
    _scales_booleans,
    _indexes_nothing,
    _reshapes_nothing,
    _multiplies_unknown_sizes,
)


def leave_to_aten(graph: Graph) -> None:
    for node in graph.nodes:
        if any(is_faulty(node) for is_faulty in _FAULTS):
            node.meta[CALLS_ATEN] = True
