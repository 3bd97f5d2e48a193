"""Computes a dense product only at the entries of the sparse tensor that masks it.

before:  s = sigmoid(p @ q.T + bias) * a
after:   like = masked("mul", a); s = scaled(like, sigmoid(product_at(like, p, q.T) + at(like, bias)))

It works on Dynamo's graph, because autograd would give the product a dense gradient.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.graphs import example_of, is_dense, is_pure, name_of
from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import without_repeats
from sparse_dispatch._core.operands import same_shape
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import operands_of
from sparse_dispatch._rules.sampled_products import dots_at

_MASKINGS = ("mul", "multiply", "sparse_mask")
_POINTWISE = frozenset(
    """
    add sub subtract mul multiply div divide truediv true_divide neg negative pow square abs sqrt rsqrt
    reciprocal exp expm1 log log1p sin cos tanh sigmoid log_sigmoid softplus relu leaky_relu elu gelu silu
    clamp clip clamp_min clamp_max maximum minimum float double half bfloat16
    """.split()  # noqa: SIM905
)


def masked(name: str, a: SparseTensor, dtype: torch.dtype) -> Tensor:
    """What the masking makes of ones."""
    if name == "sparse_mask":
        return without_repeats(a._pattern, a._stored.new_ones(a._pattern.nnz, dtype=dtype))
    return a * a._stored.new_ones([1] * a.dim(), dtype=dtype)


def product_at(like: SparseTensor, left: Tensor, right: Tensor) -> Tensor:
    left, right = operands_of("matmul", left, right)
    return dots_at(like._pattern, left, right.mT).to(left.dtype)


def at(like: SparseTensor, x: Tensor) -> Tensor:
    return sample(x[(None,) * (like.dim() - x.dim())], like._pattern)


def scaled(like: SparseTensor, factors: Tensor) -> SparseTensor:
    return from_values(like._pattern, values_of(like) * factors)


IN_GRAPH = (masked, product_at, at, scaled)


def _operands(node: Node) -> tuple[Node, Node] | None:
    """Of a masking: the dense one, and the sparse one of the same shape."""
    if name_of(node) in _MASKINGS and len(node.args) == 2 and not node.kwargs:
        for dense, sparse in (node.args, node.args[::-1]):
            a = graphs.sparse_example(sparse)
            if a is not None and is_dense(dense) and a._stored.dim() == 1 and a.dim() > 1:
                fits = same_shape(a.shape[-2:], example_of(dense).shape[-2:]) and same_shape(
                    a.shape, example_of(node).shape
                )
                return (dense, sparse) if fits else None  # type: ignore[return-value]
    return None


def _is_product(node: Node) -> bool:
    matrices = [x for x in node.args if is_dense(x) and example_of(x).dim() > 1]
    return name_of(node) in graphs.DENSE_PRODUCTS and len(matrices) == 2 and not node.kwargs


def _is_pointwise(node: Node) -> bool:
    sparse = any(graphs.sparse_example(x) is not None for x in node.all_input_nodes)
    return name_of(node) in _POINTWISE and is_dense(node) and not sparse and is_pure(node)


def _only_masked(product: Node) -> list[Node]:
    """The product and the pointwise work on it, if nothing but maskings reads them."""
    found, node = [product], product
    while pending := [user for member in found for user in member.users if user > node]:
        following = min(pending)
        while (node := node.next) is not following:
            if not is_pure(node):
                return []
        if _is_pointwise(node) and same_shape(example_of(node).shape[-2:], example_of(product).shape[-2:]):
            found.append(node)
        elif not _operands(node):
            return []
    return found


def _sample(module: GraphModule, masking: Node, members: set[Node]) -> None:
    dense, sparse = _operands(masking)  # type: ignore[misc]

    def call(function: Any, *args: Any) -> Node:
        node = module.graph.call_function(function, args)
        node.meta["example_value"] = None
        return node

    @functools.cache
    def at_entries(node: Node) -> Node:
        if node not in members:
            return call(at, like, node) if is_dense(node) and example_of(node).dim() else node
        if _is_product(node):
            return call(product_at, like, *node.args)
        arguments: Any = map_arg((node.args, node.kwargs), at_entries)
        copy = module.graph.create_node(node.op, node.target, *arguments)
        copy.meta = {**node.meta, "example_value": None}
        return copy

    with module.graph.inserting_before(masking):
        like = call(masked, name_of(masking), sparse, example_of(dense).dtype)
        result = call(scaled, like, at_entries(dense))
    result.meta = {**masking.meta, "sparse_native": graphs.is_native(masking)}
    masking.replace_all_uses_with(result)
    module.graph.erase_node(masking)


def sample_products(root: GraphModule) -> None:
    for module in [m for m in root.modules() if isinstance(m, GraphModule)]:
        nodes = list(module.graph.nodes)
        members = {node for product in filter(_is_product, nodes) for node in _only_masked(product)}
        for node in nodes:
            if (operands := _operands(node)) and operands[0] in members:
                _sample(module, node, members)
        for node in reversed(nodes):
            if node in members and not node.users:
                module.graph.erase_node(node)
        if members:
            module.recompile()
