"""Makes one call of a graph's independent lookups, and of the `cat` or `stack` that follows them.

A batch stands where its first lookup stood. A later lookup joins it if that, and all that computes its
arguments, can move up there: none of it depends on a lookup, and nothing in between writes to what it reads.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.lookups import (
    changes_mode,
    has_hidden_effects,
    is_lookup,
    is_pure,
    storages_of,
)
from sparse_dispatch._embeddings.functional import batched_lookups
from sparse_dispatch._embeddings.lookup import Join
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous

_VIEWS = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_JOINS = ("cat", "concat", "concatenate", "stack")
_MOST_COPIED = 4  # of a join's other operands; Inductor copies any number in one kernel


@dataclass
class _Output:
    """A result of the batch. Its pieces are lookups, and other nodes that are copied."""

    dim: int
    pieces: list[Node]
    replaced: list[Node] = field(default_factory=list)  # the views and joins that it makes needless


@dataclass(eq=False)
class _Batch:
    lookups: list[Node]
    outputs: dict[Node, _Output]  # by the node that each stands for


def _is_reshape(node: Node) -> bool:
    if not (node.args and graphs.is_dense(node) and graphs.is_dense(node.args[0])):
        return False
    if graphs.name_of(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return all(x is None or x is ... or x == slice(None) for x in index)
    return (
        graphs.name_of(node) in _VIEWS
        and graphs.example_of(node).dtype == graphs.example_of(node.args[0]).dtype
    )


def _bags(lookup: Node) -> Any:
    return math.prod(graphs.example_of(lookup).shape[:-1])


def _fixed_shape(node: Node) -> tuple[int, ...] | None:
    """As `view` takes it, if that needs no sizes from the graph."""
    shape = tuple(n if isinstance(n, int) else -1 for n in graphs.example_of(node).shape)
    return shape if shape.count(-1) < 2 and 0 not in shape else None


class _Sweep:
    """Visits the nodes in order."""

    def __init__(self, graph: Graph) -> None:
        self.batches: list[_Batch] = []
        self._open: list[_Batch] = []  # those since the last change of mode
        self._place: dict[Node, float] = {node: i for i, node in enumerate(graph.nodes)}
        self._moves = itertools.count(2)
        self._last_write: dict[int, float] = {}
        self._owner: dict[Node, _Batch] = {}
        for node in list(self._place):
            if node.op in ("call_function", "call_method", "call_module"):
                self._visit(node)

    def _visit(self, node: Node) -> None:
        if not is_pure(node):
            self._last_write |= dict.fromkeys(storages_of(node.all_input_nodes), self._place[node])
            if changes_mode(node):
                self._open = []
        elif is_lookup(node):
            self._add_lookup(node)
        elif graphs.name_of(node) in _JOINS and graphs.is_dense(node) and "out" not in node.kwargs:
            self._add_join(node)

    def _move_up(self, batch: _Batch, nodes: Sequence[Node]) -> bool:
        """Makes these arguments available to the batch, if all can be."""
        anchor, moving, stack = batch.lookups[0], set[Node](), list(nodes)
        start = self._place[anchor]
        while stack:
            if (node := stack.pop()) in moving:
                continue
            if any(self._last_write.get(storage, -1) > start for storage in storages_of([node])):
                return False
            if self._place[node] < start or node.op == "placeholder":
                continue
            if is_lookup(node) or node in self._owner or has_hidden_effects(node):
                return False
            if node.op != "get_attr" and not is_pure(node):
                return False
            moving.add(node)
            stack += node.all_input_nodes
        for node in sorted(moving, key=self._place.__getitem__):
            anchor.prepend(node)
            self._place[node] = start - 1 / next(self._moves)  # after those that were moved before it
        return True

    def _add_lookup(self, node: Node) -> None:
        def kind(lookup: Node) -> Any:
            return graphs.example_of(lookup).dtype, graphs.example_of(lookup).device

        alike = (batch for batch in self._open if kind(batch.lookups[0]) == kind(node))
        batch = next((batch for batch in alike if self._move_up(batch, node.all_input_nodes)), None)
        if batch is None:
            self.batches.append(batch := _Batch([], {}))
            self._open.append(batch)
        self._place[node] = self._place[batch.lookups[0]] if batch.lookups else self._place[node]
        batch.lookups.append(node)
        batch.outputs[node], self._owner[node] = _Output(1, [node]), batch

    def _source(self, operand: Node) -> list[Node]:
        """The nodes from it back to an output of a batch, if only it reads them; otherwise none."""
        chain = [operand]
        while len(chain[-1].users) == 1:
            if chain[-1] in self._owner:
                return chain
            if not _is_reshape(chain[-1]):
                break
            chain.append(chain[-1].args[0])  # type: ignore[arg-type]
        return []

    def _add_join(self, node: Node) -> None:
        operands: Any = node.args[0] if node.args else node.kwargs["tensors"]
        dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis", 0))
        if not isinstance(operands, list | tuple) or not isinstance(dim, int) or not _fixed_shape(node):
            return
        chains, result = [self._source(x) for x in operands], graphs.example_of(node)
        if len(set(operands)) < len(operands) or not is_surely_contiguous(result) or not any(chains):
            return
        batch = self._owner[next(filter(None, chains))[-1]]
        inner = [batch.outputs.get(chain[-1]) if chain else None for chain in chains]
        others = [x for x, output in zip(operands, inner, strict=True) if output is None]
        pieces = [
            y for x, output in zip(operands, inner, strict=True) for y in (output.pieces if output else [x])
        ]
        lookups = [
            x
            for output in inner
            if output
            for x in output.pieces
            if is_lookup(x) and self._owner.get(x) is batch
        ]
        outer = math.prod(result.shape[: dim % result.dim()])
        if all(statically_known_true(_bags(x) == outer) for x in lookups):
            joined = 1
        elif statically_known_true(outer == 1) and len(lookups) == len(pieces):
            joined = 0
        else:
            return
        widths = [graphs.example_of(x).size(-1) for x in lookups]
        if (
            batch not in self._open
            or len(pieces) - len(lookups) > _MOST_COPIED
            or any(output and output.dim != joined and len(output.pieces) > 1 for output in inner)
            or not (joined or all(statically_known_true(width == widths[0]) for width in widths))
            or not all(graphs.is_dense(x) and _is_like(graphs.example_of(x), result) for x in operands)
            or not self._move_up(batch, others)
        ):
            return
        replaced = [node]
        for chain, output in zip(chains, inner, strict=True):
            if output:
                replaced += chain[:-1] + batch.outputs.pop(chain[-1]).replaced
        batch.outputs[node], self._owner[node] = _Output(joined, pieces, replaced), batch


def _is_like(operand: Tensor, result: Tensor) -> bool:
    is_empty = any(isinstance(n, int) and n == 0 for n in operand.shape)
    return (operand.dtype, operand.device) == (result.dtype, result.device) and not is_empty


def _replace(graph: Graph, batch: _Batch, site_of: Callable[[Sequence[Node]], Any]) -> None:
    numbers, others, joins = {node: i for i, node in enumerate(batch.lookups)}, list[Node](), []
    for node, output in batch.outputs.items():
        copied = [x for x in output.pieces if x not in numbers]
        places = {x: ~i for i, x in enumerate(copied, len(others))}
        others += copied
        pieces = tuple(numbers[x] if x in numbers else places[x] for x in output.pieces)
        joins.append(tuple(Join(output.dim, pieces, None if node in numbers else _fixed_shape(node))))
    calls = [(node.target.__name__, node.args, node.kwargs) for node in batch.lookups]  # type: ignore[union-attr]
    with graph.inserting_before(batch.lookups[0]):
        call = graph.call_function(batched_lookups, (calls, joins, others, site_of(batch.lookups)))
        call.meta = {**batch.lookups[0].meta, "example_value": tuple(map(graphs.example_of, batch.outputs))}
        call.meta["sparse_fallbacks"] = [x for n in batch.lookups for x in n.meta.get("sparse_fallbacks", ())]
        for i, node in enumerate(batch.outputs):
            result = graph.call_function(operator.getitem, (call, i))
            node.replace_all_uses_with(result, propagate_meta=True)
    for node in (*(x for output in batch.outputs.values() for x in output.replaced), *batch.lookups):
        graph.erase_node(node)


def batch_lookups(graph: Graph, site_of: Callable[[Sequence[Node]], Any]) -> None:
    """site_of(lookups) gives the Site of those that are made together, or None."""
    for batch in reversed(_Sweep(graph).batches):  # a batch may copy the result of an earlier one
        if len(batch.lookups) > 1:
            _replace(graph, batch, site_of)
    for node in filter(is_lookup, graph.nodes):
        if site := site_of([node]):
            node.update_kwarg("site", site)
