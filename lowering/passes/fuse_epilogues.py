"""Moves the pointwise work that follows a segment_reduce, or an edge program, into its kernel.

before:  y = segment_reduce(...); z = add(y, bias); h = relu(z); mask = le(h, 0)
after:   h, mask = fused_segment_reduce(
             ..., "t0 = add(acc, x0); t1 = relu(t0); t2 = le(t1, 0.0); return t1, t2", [bias])

Every value that something else still needs becomes an output of the kernel.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype, name_of
from sparse_dispatch.lowering.passes.pointwise import EpilogueBuilder, can_translate
from sparse_dispatch.lowering.primitives import edge_program
from sparse_dispatch.lowering.primitives.segment_reduce import FUSED_OPERATOR, OPERATOR
from sparse_dispatch.lowering.torch_internals import writes_to_an_argument

_MOST_NODES = 48
RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


def _accumulation_dtype(root: Node) -> torch.dtype | None:
    _, _, _, weights, x, _, _ = root.args
    dtypes = [node.meta["val"].dtype for node in (x, weights) if isinstance(node, Node)]
    return (
        accumulation_dtype(*dtypes) if all(d in FLOATS for d in (*dtypes, root.meta["val"].dtype)) else None
    )


def laid_out_alike(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and statically_known_true(
        sym_eq((*a.shape, *a.stride()), (*b.shape, *b.stride()))
    )


def _split_followers(root: Node, acc: torch.dtype) -> tuple[list[Node], list[Node]]:
    """The nodes to fuse, and the nodes before the last of them that must wait for the kernel's outputs."""
    members, waiting, settled = {root: None}, dict[Node, None](), 0
    kernel = root.all_input_nodes if root.target is operator.getitem else []  # its other outputs wait too
    node = root.next
    while node.op != "output" and not writes_to_an_argument(node.target) and len(members) < _MOST_NODES:
        inputs = node.all_input_nodes
        if any(n in waiting or n in kernel for n in inputs):
            waiting[node] = None
        elif any(n in members for n in inputs):
            if can_translate(node, acc) and laid_out_alike(node.meta["val"], root.meta["val"]):
                members[node], settled = None, len(waiting)
            else:
                waiting[node] = None
        node = node.next
    return list(members), list(waiting)[:settled]


def _fuse(graph: Graph, root: Node, acc: torch.dtype, replace: Callable[..., list[Node]]) -> None:
    """replace(epilogue, operands, dtypes, examples) adds the fused kernel, and returns its outputs."""
    members, waiting = _split_followers(root, acc)
    results = [node for node in members if any(user not in members for user in node.users)]
    if len(members) == 1 or not results:
        return
    builder = EpilogueBuilder(root, acc)
    for node in members[1:]:
        builder.add(node)
    examples = [node.meta["val"] for node in results]
    fusion = (
        builder.finish(results),
        builder.operands,
        [name_of(example.dtype) for example in examples],
    )

    rest = members[-1].next
    with graph.inserting_before(rest):
        for node, output in zip(results, replace(*fusion, examples), strict=True):
            node.replace_all_uses_with(output, propagate_meta=True)
    for node in waiting:
        rest.prepend(node)
    for node in reversed(members):
        inputs = node.all_input_nodes
        graph.erase_node(node)
        for constant in inputs:
            if not constant.users and constant.op == "call_function" and not constant.all_input_nodes:
                graph.erase_node(constant)


def _outputs_of(
    graph: Graph, like: Node, target: Any, args: Any, examples: list[Tensor], first: int = 0
) -> list[Node]:
    call = graph.call_function(target, args, dict(like.kwargs))
    call.meta = {**like.meta, "val": examples}
    return [graph.call_function(operator.getitem, (call, n)) for n in range(first, len(examples))]


def _fuse_after_product(graph: Graph, root: Node) -> None:
    def replace(*fusion: Any) -> list[Node]:
        return _outputs_of(graph, root, FUSED_OPERATOR, (*root.args[:-1], *fusion[:-1]), fusion[-1])

    if acc := _accumulation_dtype(root):
        _fuse(graph, root, acc, replace)


def _skip_reshapes(graph: Graph, root: Node, view: Node) -> None:
    """Those that end in the shape of the kernel's matrix, as when heads are split off and joined again."""
    for user in [user for user in view.users if user.target in RESHAPES]:
        _skip_reshapes(graph, root, user)
        if laid_out_alike(user.meta["val"], root.meta["val"]) and all(u.op != "output" for u in user.users):
            user.replace_all_uses_with(root)
        if not user.users:
            graph.erase_node(user)


def _fuse_after_program(graph: Graph, call: Node) -> None:
    *arguments, acc, _, _, dtypes = call.args
    last = len(call.meta["val"]) - 1
    root = next((user for user in call.users if user.args[1] == last), None)
    if root is None:
        return
    call.append(root)
    _skip_reshapes(graph, root, root)
    others = [user for user in call.users if user is not root]

    def replace(epilogue: str, operands: list[Node], names: list[str], examples: list[Tensor]) -> list[Node]:
        fused = (*arguments, acc, epilogue, operands, [*dtypes[:last], *names])  # type: ignore[index, misc]
        outputs = _outputs_of(graph, call, call.target, fused, [*call.meta["val"][:last], *examples], last)
        for other in others:
            other.replace_input_with(call, outputs[0].all_input_nodes[0])
        return outputs

    _fuse(graph, root, acc, replace)  # type: ignore[arg-type]
    if not call.users:
        graph.erase_node(call)


def fuse_epilogues(graph: Graph) -> None:
    # Last first: where two products meet in one sum, the earlier is then the later one's operand.
    for node in [node for node in reversed(graph.nodes) if node.target in (OPERATOR, edge_program.OPERATOR)]:
        (_fuse_after_product if node.target is OPERATOR else _fuse_after_program)(graph, node)
