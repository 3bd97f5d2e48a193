"""Lets the lookups in sharded tables stay in Dynamo's graph, if they could all be made before it starts.

Note [Hoisted lookups]
Collectives must run in the same order on every rank, and Inductor promises none. So these lookups are never
compiled: the backend makes them together before the graph runs, and passes their results in. A lookup whose
arguments cannot be computed by then breaks the graph, and sends messages of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import unimplemented
from torch.fx import Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.lookups import changes_mode, has_hidden_effects, is_pure, storages_of
from sparse_dispatch.distributed._lookups import Lookup, Options, request_of
from sparse_dispatch.distributed._messages import INPUT_ERRORS
from sparse_dispatch.distributed._shards import sharding_of

_CALLS = ("call_function", "call_method")


def sharded_lookup(shard: Tensor, ids: Tensor, offsets: Any, weights: Any, options: Any) -> Tensor:
    """Stands for `traced_lookup` in the graph, and gives only the shape of its result."""
    request = request_of(lookup := Lookup(None, shard, ids, offsets, weights, Options(*options)))
    learned = shard.sum() if weights is None else shard.sum() + weights.sum()
    result = learned.to(lookup.options.dtype).expand(*request.bags, shard.size(1))
    return result.clone(memory_format=torch.contiguous_format)


def sources_of(nodes: list[Node]) -> set[Node]:
    """All that their arguments are computed from."""
    found, stack = set[Node](), [x for node in nodes for x in node.all_input_nodes]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += node.all_input_nodes
    return found


def _can_move(node: Node) -> bool:
    if node.op == "placeholder":
        return graphs.sparse_example(node) is None
    is_special = graphs.is_sparse_work(node) or node.target is sharded_lookup or has_hidden_effects(node)
    return node.op in _CALLS and is_pure(node) and not (is_special or node.meta.get("unbacked_bindings"))


def _obstacle(node: Node, tx: Any) -> str | None:
    (shard, *arguments, options), sources = node.args, sources_of([node])
    given = shard.meta.get("grapharg")  # type: ignore[union-attr]
    if tx.output.current_tracer.parent is not None:
        return "it is in a checkpointed region or another subgraph"
    if given is None or sharding_of(given.example) is None:
        return "its weight is not the table's own"
    if not all(map(_can_move, sources)):
        return "its arguments are random, or depend on another lookup"
    read = set(storages_of(list(sources)))
    for other in (x for x in node.graph.nodes if x.op in _CALLS and x is not node and not is_pure(x)):
        if changes_mode(other) or not read.isdisjoint(storages_of(other.all_input_nodes)):
            return "earlier code changes its arguments, or a mode"
    try:
        with tx.output.fake_mode:
            sharded_lookup(graphs.example_of(shard), *map(graphs.example_of, arguments), options)  # type: ignore[call-arg]
    except INPUT_ERRORS as error:  # eager mode tells the other ranks
        return str(error)
    return None


def run_lookup(node: Node, tx: Any, run: Callable[[], Any]) -> Any:
    if obstacle := _obstacle(node, tx):
        unimplemented(
            gb_type="Lookup in a sharded table",
            context="",
            explanation=f"It cannot be made before the graph runs, as {obstacle}.",
            hints=["Compute its ids outside the compiled function."],
        )
    return run()
