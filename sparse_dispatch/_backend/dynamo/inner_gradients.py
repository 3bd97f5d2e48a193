"""Keeps `autograd.grad(..., create_graph=True)` in the graph, so that a loss on its result can be trained.

Dynamo can trace the call, but only under a setting that would also trace `backward()`. Its own checks miss
keyword arguments, and would then let `allow_unused=True` turn a gradient into None.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, TensorVariable, VariableTracker
from torch.fx import Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._embeddings.functional import LOOKUPS, table_and_flag
from sparse_dispatch._patches.manifest import INNER_GRADIENTS
from sparse_dispatch._patches.patching import Edit, calling, patch, wrapping

_SIGNATURE = inspect.signature(torch.autograd.grad)


def _nodes_in(variable: Any) -> set[Node]:
    found: list[Any] = []
    VariableTracker.visit(found.append, variable)
    return {x.as_proxy().node for x in found if isinstance(x, TensorVariable)}


def _differentiated(outputs: Iterable[Node]) -> set[Node]:
    found, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in found and graphs.may_require_grad(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _may_depend_on(inputs: set[Node], nodes: set[Node]) -> list[Node]:
    """The graph's arguments that might have been computed from one of the `inputs`, outside the graph."""
    given = {x for x in inputs if x.op == "placeholder"}
    others = [x for x in nodes if x.op == "placeholder" and given - {x}]
    return [x for x in others if not isinstance(x.meta["grapharg"].example, torch.nn.Parameter)]


def _obstacle(inputs: set[Node], nodes: set[Node]) -> str | None:
    tables = {table_and_flag(x.target, x.args, x.kwargs)[0] for x in nodes if x.target in LOOKUPS.values()}
    if any(x in tables or graphs.sparse_example(x) is not None for x in inputs):
        return "one of the gradients is sparse"
    if any(getattr(x.target, "__name__", "") == "autograd_function_apply" for x in nodes):
        return "it goes through an autograd.Function, whose backward Dynamo traces without derivatives"
    if not all(graphs.example_of(x).is_leaf for x in _may_depend_on(inputs, nodes)):
        return "part of what it differentiates was computed before this graph"
    return None


def _trace_grad(call: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    creates_graph = isinstance(flag := given.get("create_graph"), ConstantVariable) and flag.value
    if not (creates_graph or tx.output.root_tx.one_graph):
        return call(args, kwargs)
    outputs, inputs = given.pop("outputs"), given.pop("inputs")
    wanted, nodes = _nodes_in(inputs), _differentiated(_nodes_in(outputs))
    if obstacle := _obstacle(wanted, nodes):
        unimplemented(
            gb_type="autograd.grad that sparse_dispatch cannot trace",
            context="torch.autograd.grad",
            explanation=f"This call cannot stay in the graph: {obstacle}.",
            hints=["Compute all that it differentiates in the same compiled function, from dense tensors."],
        )
    for node in _may_depend_on(wanted, nodes):
        is_leaf = AttrSource(node.meta["grapharg"].source, "is_leaf")
        install_guard(is_leaf.make_guard(GuardBuilder.CONSTANT_MATCH))
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        return call([outputs, inputs], dict(given))


def _edits(is_ours: Callable[[Any], bool]) -> Iterator[Edit]:
    def call_function(original: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.value is torch.autograd.grad and is_ours(tx):
            return _trace_grad(lambda *arguments: original(self, tx, *arguments), tx, args, kwargs)
        return original(self, tx, args, kwargs)

    return wrapping(INNER_GRADIENTS, calling, call_function=call_function)


def install(is_ours: Callable[[Any], bool]) -> None:
    patch(INNER_GRADIENTS, lambda: _edits(is_ours))
