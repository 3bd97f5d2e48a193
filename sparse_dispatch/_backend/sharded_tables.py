"""Makes a graph's lookups in sharded tables together, before it runs; see Note [Hoisted lookups]."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.sharded import sharded_lookup, sources_of
from sparse_dispatch.distributed._lookups import look_up_marked

Compiled = Callable[..., Any]


def lookups_in(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=sharded_lookup))


def _arguments_of(module: GraphModule, lookups: list[Node]) -> GraphModule:
    """A function of the graph's inputs."""
    graph, copies, needed = Graph(), dict[Node, Node](), sources_of(lookups)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            copies[node] = graph.placeholder(node.name)
        elif node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg([node.args for node in lookups], copies.__getitem__))
    return GraphModule(nn.Module(), graph)


def hoist_lookups(
    module: GraphModule, inputs: Sequence[Any]
) -> tuple[list[Any], Callable[[Compiled], Compiled]]:
    """Changes the graph. Returns its new example inputs, and what restores the old signature."""
    if not (lookups := lookups_in(module)):
        return list(inputs), lambda compiled: compiled
    graph, examples, arguments = module.graph, list(inputs), _arguments_of(module, lookups)
    last = graph.find_nodes(op="placeholder")[-1]
    for number, node in enumerate(lookups):
        result = graphs.example_of(node)
        examples.append(result.detach().requires_grad_(result.requires_grad))
        with graph.inserting_after(last):
            last = graphs.add_part(node.args[0], number, examples[-1])  # type: ignore[arg-type]
        with graph.inserting_before(node):  # the graph may change the result in place, or return it
            node.replace_all_uses_with(graph.call_method("clone", (last,)), propagate_meta=True)
        graph.erase_node(node)

    def adapt(compiled: Compiled) -> Compiled:
        return lambda *inputs: compiled(*inputs, *look_up_marked(arguments.forward(*inputs)))

    return examples, adapt
