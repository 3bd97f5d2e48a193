"""Lets the gradient of each table that a graph only looks up leave it; see Note [Gradient tokens]."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._core.fallback import Fallback
from sparse_dispatch._embeddings.functional import LOOKUPS, table_and_flag
from sparse_dispatch._embeddings.token import new_token, token_for

Compiled = Callable[..., Any]

# What these give has no gradient.
_WITHOUT_GRADIENT = (
    "detach",
    "size",
    "numel",
    "dim",
    "stride",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
)


def _table_of(node: Node) -> Any:
    return table_and_flag(node.target, node.args, node.kwargs)[0] if node.target in LOOKUPS.values() else None


def _requires_grad(node: Node) -> bool:
    return bool(getattr(node.meta.get("example_value"), "requires_grad", False))


def _uses(table: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that reads it, checkpointed regions included, and what it is called there."""
    for user in table.users:
        if graphs.checkpointed_region(user) is None:
            yield user, table
        for inner in graphs.region_inputs(user, table):
            yield from _uses(inner)


def _is_only_looked_up(table: Node) -> bool:
    lookups = [user for user, name in _uses(table) if _table_of(user) is name]
    others = [
        user for user, _ in _uses(table) if user not in lookups and user.target not in _WITHOUT_GRADIENT
    ]
    dense = [user for user in others if user.op == "output" or graphs.may_require_grad(user)]
    return _requires_grad(table) and any(map(_requires_grad, lookups)) and not dense


def _pass_token(table: Node, token: Node, sites: Iterator[int]) -> None:
    for user in list(table.users):
        if _table_of(user) is table:
            user.update_kwarg("site", (token, next(sites)))
        for inner in graphs.region_inputs(user, table):
            _pass_token(inner, graphs.add_region_input(user, token), sites)


def _announce_dense_gradients(module: GraphModule) -> None:
    """A table that is computed in the graph has no token."""
    placeholders = module.graph.find_nodes(op="placeholder")
    on_inputs = {user for table in placeholders for user, name in _uses(table) if _table_of(user) is name}
    for node in graphs.all_nodes(module):
        table = _table_of(node)
        if table is not None and node not in on_inputs and _requires_grad(table) and _requires_grad(node):
            node.meta["sparse_fallbacks"] = [Fallback("embedding", "a dense gradient for a computed table")]


def add_tokens(
    module: GraphModule, inputs: Sequence[Any]
) -> tuple[list[Any], Callable[[Compiled], Compiled]]:
    """Changes the graph. Returns its new example inputs, and what restores the old signature."""
    _announce_dense_gradients(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    looked_up = [i for i, node in enumerate(placeholders) if _is_only_looked_up(node)]
    if not looked_up:
        return list(inputs), lambda compiled: compiled
    examples, sites = list(inputs), itertools.count()
    body = next(node for node in module.graph.nodes if node.op != "placeholder")
    for position in looked_up:
        examples.append(graphs.fake_like(new_token().requires_grad_()))
        with module.graph.inserting_before(body):
            token = graphs.add_part(placeholders[position], 0, examples[-1])
        _pass_token(placeholders[position], token, sites)
    graphs.recompile(module)

    def adapt(compiled: Compiled) -> Compiled:
        def call(*inputs: Tensor) -> Any:
            return compiled(*inputs, *[token_for(inputs[position]) for position in looked_up])

        return call

    return examples, adapt
