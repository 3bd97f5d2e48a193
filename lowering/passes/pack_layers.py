"""Gives the sparse layers of an inference graph the CPU's packed kernel, with their activation inside it.

before:  y = block_linear(offsets, ids, "csr", blocks, x, bias, ...); h = relu(view(y))
after:   p = pack_pattern(offsets, ids, ...); h = view(packed_linear(p, blocks, x, bias, ..., "relu(acc)"))

A GPU packs nothing, and takes only the activation, as `fused_block_linear`.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.kernels.packing import can_pack, has_kernel
from sparse_dispatch.lowering.kernels.select import runs_cpp, runs_triton
from sparse_dispatch.lowering.passes.edges.forms import is_backward, value_of
from sparse_dispatch.lowering.passes.fuse_epilogues import RESHAPES, laid_out_alike
from sparse_dispatch.lowering.passes.pointwise import EpilogueBuilder, can_translate, constant_of
from sparse_dispatch.lowering.passes.prepare_indices import call_before, matrix_shape
from sparse_dispatch.lowering.primitives import block_linear, packed_linear
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous

_MOST_NODES = 32
_NONE = str(IDENTITY)


def _can_be_packed(layer: Node) -> bool:
    args: Any = layer.args
    offsets, ids, layout, _, _, _, _, by_column, dtype = args
    blocks, x, *bias = (value_of(node) for node in args[3:6] if node is not None)
    (_, height, breadth), outputs = blocks.shape, value_of(layer).size(1)
    return (
        (layout, by_column) == ("csr", False)
        and None not in (offsets, ids)
        and runs_cpp(x)
        and dtype in FLOATS
        and all(t.dtype == dtype for t in (blocks, x, *bias))
        and is_surely_contiguous(blocks)
        and has_kernel(operator.index(height), operator.index(breadth))
        and can_pack(outputs // height, x.size(1) // breadth)
    )


def _activation_after(root: Node, acc: torch.dtype) -> list[Node]:
    """The most nodes that compute one tensor like `root` from it alone, if nothing else reads the others."""
    members, node, longest = [root], root.next, 1
    unvisited = set(root.users)
    while unvisited and len(members) < _MOST_NODES:
        if node in unvisited:
            are_known = all(x in members or constant_of(x) is not None for x in node.all_input_nodes)
            if not (
                are_known and can_translate(node, acc) and laid_out_alike(value_of(node), value_of(root))
            ):
                break
            members.append(node)
            if not (unvisited := unvisited - {node}) and value_of(node).dtype == value_of(root).dtype:
                longest = len(members)
            unvisited |= set(node.users)
        node = node.next
    return members[1:longest]


def _absorb_activation(layer: Node) -> str:
    """Removes it from the graph, and returns its text."""
    root, acc = layer, accumulation_dtype(value_of(layer).dtype)
    while len(root.users) == 1 and (user := next(iter(root.users))).target in RESHAPES:
        root = user
    if not (members := _activation_after(root, acc)):
        return _NONE
    builder = EpilogueBuilder(root, acc)
    for node in members:
        builder.add(node)
    members[-1].replace_all_uses_with(root)
    for node in reversed(members):
        layer.graph.erase_node(node)
    return builder.finish(members[-1:])


def pack_layers(graph: Graph) -> None:
    layers = graph.find_nodes(op="call_function", target=block_linear.OPERATOR)
    if not layers or any(map(is_backward, graph.nodes)):
        return
    for layer in layers:
        if _can_be_packed(layer):
            packed = call_before(layer, packed_linear.PACK, *layer.args[:2], *matrix_shape(layer))
            activation = _absorb_activation(layer)
            fused = call_before(layer, packed_linear.OPERATOR, packed, *layer.args[3:7], activation)
        elif runs_triton(value_of(layer).device) and (activation := _absorb_activation(layer)) != _NONE:
            fused = call_before(layer, block_linear.FUSED_OPERATOR, *layer.args, activation)
        else:
            continue
        layer.replace_all_uses_with(fused)
        graph.erase_node(layer)
    graph.eliminate_dead_code()
