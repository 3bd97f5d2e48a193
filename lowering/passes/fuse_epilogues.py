"""Moves the pointwise work that follows a segment_reduce into its kernel.

before:  y = segment_reduce(...); z = add(y, bias); h = relu(z); mask = le(h, 0)
after:   h, mask = fused_segment_reduce(
             ..., "t0 = add(acc, x0); t1 = relu(t0); t2 = le(t1, 0.0); return t1, t2", [bias])

Every value that something else still needs becomes an output of the kernel.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype, name_of
from sparse_dispatch.lowering.passes.pointwise import EpilogueBuilder, can_translate
from sparse_dispatch.lowering.primitives.segment_reduce import FUSED_OPERATOR, OPERATOR
from sparse_dispatch.lowering.torch_internals import writes_to_an_argument

_MOST_NODES = 48


def _accumulation_dtype(root: Node) -> torch.dtype | None:
    _, _, _, weights, x, _, _ = root.args
    dtypes = [node.meta["val"].dtype for node in (x, weights) if isinstance(node, Node)]
    return (
        accumulation_dtype(*dtypes) if all(d in FLOATS for d in (*dtypes, root.meta["val"].dtype)) else None
    )


def _laid_out_alike(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and statically_known_true(
        sym_eq((*a.shape, *a.stride()), (*b.shape, *b.stride()))
    )


def _split_followers(root: Node, acc: torch.dtype) -> tuple[list[Node], list[Node]]:
    """The nodes to fuse, and the nodes before the last of them that must wait for the kernel's outputs."""
    members, waiting, settled = {root: None}, dict[Node, None](), 0
    node = root.next
    while node.op != "output" and not writes_to_an_argument(node.target) and len(members) < _MOST_NODES:
        inputs = node.all_input_nodes
        if any(n in waiting for n in inputs):
            waiting[node] = None
        elif any(n in members for n in inputs):
            if can_translate(node, acc) and _laid_out_alike(node.meta["val"], root.meta["val"]):
                members[node], settled = None, len(waiting)
            else:
                waiting[node] = None
        node = node.next
    return list(members), list(waiting)[:settled]


def _fuse(graph: Graph, root: Node, acc: torch.dtype) -> None:
    members, waiting = _split_followers(root, acc)
    results = [node for node in members if any(user not in members for user in node.users)]
    if len(members) == 1 or not results:
        return
    builder = EpilogueBuilder(root, acc)
    for node in members[1:]:
        builder.add(node)
    examples = [node.meta["val"] for node in results]
    fusion = (
        str(builder.finish(results)),
        builder.operands,
        [name_of(example.dtype) for example in examples],
    )

    rest = members[-1].next
    with graph.inserting_before(rest):
        fused = graph.call_function(FUSED_OPERATOR, (*root.args[:-1], *fusion))
        fused.meta = {**root.meta, "val": examples}
        for position, node in enumerate(results):
            node.replace_all_uses_with(
                graph.call_function(operator.getitem, (fused, position)), propagate_meta=True
            )
    for node in waiting:
        rest.prepend(node)
    for node in reversed(members):
        inputs = node.all_input_nodes
        graph.erase_node(node)
        for constant in inputs:
            if not constant.users and constant.op == "call_function" and not constant.all_input_nodes:
                graph.erase_node(constant)


def fuse_epilogues(graph: Graph) -> None:
    # Last first: where two products meet in one sum, the earlier is then the later one's operand.
    for root in reversed(graph.find_nodes(op="call_function", target=OPERATOR)):
        if acc := _accumulation_dtype(root):
            _fuse(graph, root, acc)
