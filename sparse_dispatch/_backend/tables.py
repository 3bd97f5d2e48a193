"""Batches a graph's lookups, and lets the gradients of its tables leave it; see Note [Gradient tokens]."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_dispatch._backend.batching import batch_lookups
from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.lookups import table_of
from sparse_dispatch._core.fallback import Fallback
from sparse_dispatch._embeddings.table import mark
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
    lookups = [user for user, name in _uses(table) if table_of(user) is name]
    others = [
        user for user, _ in _uses(table) if user not in lookups and user.target not in _WITHOUT_GRADIENT
    ]
    dense = [user for user in others if user.op == "output" or graphs.may_require_grad(user)]
    return _requires_grad(table) and any(map(_requires_grad, lookups)) and not dense


def _pass_token(
    module: GraphModule, token: Node | None, slots: dict[Node, int], numbers: Iterator[int]
) -> None:
    """Batches the lookups of a graph and of its checkpointed regions. `slots` has the tables of the token."""

    def site_of(lookups: Sequence[Node]) -> Any:
        chosen = tuple(slots.get(table_of(x), -1) if _requires_grad(x) else -1 for x in lookups)
        return (token, next(numbers), chosen) if max(chosen) >= 0 else None

    for node in module.graph.nodes:
        if (region := graphs.checkpointed_region(node)) is not None:
            given = [table for table in node.all_input_nodes if table in slots]
            inner = {x: slots[table] for table in given for x in graphs.region_inputs(node, table)}
            _pass_token(
                region, graphs.add_region_input(node, token) if token and inner else None, inner, numbers
            )
    batch_lookups(module.graph, site_of)


def _announce_dense_gradients(module: GraphModule) -> None:
    """A table that is computed in the graph has no token."""
    placeholders = module.graph.find_nodes(op="placeholder")
    on_inputs = {user for table in placeholders for user, name in _uses(table) if table_of(user) is name}
    for node in graphs.all_nodes(module):
        table = table_of(node)
        if table is not None and node not in on_inputs and _requires_grad(table) and _requires_grad(node):
            node.meta["sparse_fallbacks"] = [Fallback("embedding", "a dense gradient for a computed table")]


def add_tokens(
    module: GraphModule, inputs: Sequence[Any]
) -> tuple[list[Any], Callable[[Compiled], Compiled]]:
    """Changes the graph. Returns its new example inputs, and what restores the old signature."""
    _announce_dense_gradients(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    looked_up = [i for i, node in enumerate(placeholders) if _is_only_looked_up(node)]
    examples, token = list(inputs), None
    for node, table in zip(placeholders, inputs, strict=True):
        if any(table_of(user) is name for user, name in _uses(node)):
            mark(table)  # so that its gradient stays ours if Dynamo gives up, and the model runs eagerly
    if looked_up:
        examples.append(graphs.fake_like(new_token().requires_grad_()))
        with module.graph.inserting_after(placeholders[-1]):
            token = graphs.add_part(placeholders[looked_up[0]], 0, examples[-1])
    slots = {placeholders[position]: slot for slot, position in enumerate(looked_up)}
    _pass_token(module, token, slots, itertools.count())
    graphs.recompile(module)

    def adapt(compiled: Compiled) -> Compiled:
        def call(*inputs: Tensor) -> Any:
            return compiled(*inputs, token_for([inputs[position] for position in looked_up]))

        return call if looked_up else compiled

    return examples, adapt
