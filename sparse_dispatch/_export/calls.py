"""Gives an export the rewrites that the backend makes on Dynamo's graph.

While the model is traced, its calls are also noted in a graph like Dynamo's. If a rewrite changes that graph,
it is run in the same trace. The model's own run is then dead code.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate

from sparse_dispatch._backend import batching, masked_attention, ordering, sampling
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering import torch_internals as internals

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATORS = {"__getitem__": operator.getitem, "__invert__": operator.invert, "__matmul__": operator.matmul}


class _Interpreted(GraphModule):
    def recompile(self) -> Any:
        """Some of its targets and constants have no source code."""


def _sizes_in(x: Any) -> list[Any]:
    if isinstance(x, Tensor):
        return [*x.shape, *(x._stored.shape if isinstance(x, SparseTensor) else ())]
    return [x] if isinstance(x, _SYMBOLS) else []


def _version_of(x: Any) -> int | None:
    return internals.version_of(x) if isinstance(x, Tensor) else None


def _autocast() -> Any:
    return [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]


class Calls:
    def __init__(self) -> None:
        self._graph = Graph()
        self._nodes: dict[int, Node] = {}  # by the id of their example, which they keep alive
        self._given: dict[Node, tuple[Any, int | None]] = {}  # and the version that it had
        self._autocast, self._can_repeat = _autocast(), True

    def _bound(self, node: Node, value: Any) -> Node:
        node.meta["example_value"] = value
        if isinstance(value, (Tensor, *_SYMBOLS)):
            self._nodes[id(value)] = node
        elif isinstance(value, tuple | list):
            for n, x in enumerate(value):
                self._bound(self._graph.call_function(operator.getitem, (node, n)), x)
        return node

    def _node_of(self, x: Any) -> Any:
        if not isinstance(x, (Tensor, *_SYMBOLS)):
            return x
        if id(x) not in self._nodes:
            with self._graph.inserting_before():  # at the start
                self._given[self._bound(self._graph.placeholder("given"), x)] = x, _version_of(x)
        return self._nodes[id(x)]

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments: Any = map_aggregate((tuple(args), kwargs), self._node_of)
        result = function(*args, **kwargs)
        values = internals.leaves(result)
        # A second run would give such a size another name.
        is_fixed = not has_free_unbacked_symbols([size for x in values for size in _sizes_in(x)])
        self._can_repeat &= is_fixed and _autocast() == self._autocast
        if result is None or any(isinstance(x, Tensor) for x in values):
            name = getattr(function, "__name__", "call")
            is_method = getattr(Tensor, name, None) is function and name not in _OPERATORS
            target: Any = name if is_method else _OPERATORS.get(name, function)
            kind = "call_method" if is_method else "call_function"
            self._bound(self._graph.create_node(kind, target, arguments[0], arguments[1], "call"), result)
        return result

    def rewritten(self, results: Any) -> Any:
        flat, structure = internals.flatten(results)
        self._graph.output(list(map(self._node_of, flat)))
        if not self._can_repeat or any(_version_of(x) != before for x, before in self._given.values()):
            return results
        module, before = _Interpreted(nn.Module(), self._graph), list(self._graph.nodes)
        masked_attention.fuse_in_place(module)
        sampling.sample_products(module)
        ordering.order_products(module)
        batching.batch_lookups(self._graph, lambda lookups: None)
        if list(self._graph.nodes) == before:
            return results
        given = {node: x for node, (x, _) in self._given.items()}
        return internals.unflatten(Interpreter(module).run(initial_env=given), structure)
