"""From the nodes of a graph to the expression that gives one entry's row of them."""

import math
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.dtypes import HALF, name_of
from sparse_dispatch.lowering.ir.edge_program import ENTRY
from sparse_dispatch.lowering.ir.expressions import (
    Expressions,
    Layout,
    Term,
    dots_of,
    is_wide,
    loads_of,
    parts_of,
)
from sparse_dispatch.lowering.ir.operations import SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.forms import Gather, Index, Size, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.planned import Place, gathers_rows, indices_of
from sparse_dispatch.lowering.passes.pointwise import CAST, can_translate, compares, operation_of, translate
from sparse_dispatch.lowering.primitives import sampled_dot
from sparse_dispatch.lowering.torch_internals import storage_of, writes_to_an_argument

aten = torch.ops.aten

# Beyond these a value is stored, which is then cheaper than computing it again in each kernel.
_MOST_PARTS, _MOST_DOTS, _MOST_INDICES, _MOST_DEPTH = 96, 3, 4, 64
# Work on the rows of a table is repeated for each entry that reads them, so it must be cheap.
_CHEAP = (
    aten.add,
    aten.sub,
    aten.mul,
    aten.div,
    aten.neg,
    aten.abs,
    aten.relu,
    aten.clamp_min,
    aten.clamp_max,
)


class Lifted(NamedTuple):
    term: Term
    nodes: frozenset[Node] = frozenset()  # those that it stands for
    wide_nodes: frozenset[Node] = frozenset()


class _DoesNotFit(Exception):
    pass


def _layout_of_part(whole: Sequence[Size], layout: Layout, part: Sequence[Size]) -> Layout:
    """For rows of shape `part` that broadcast to `whole`."""
    if math.prod(part) in (1, math.prod(whole)):
        return Layout(1, 1) if math.prod(part) == 1 else layout
    for split in range(len(whole) + 1):
        heads, width = math.prod(part[:split]), math.prod(part[split:])
        if (
            math.prod(whole[:split]) == layout.heads
            and heads in (1, layout.heads)
            and width in (1, layout.width)
        ):
            return Layout(heads, width)
    raise _DoesNotFit


def summed_dims(node: Node) -> list[int] | None:
    if node.target is not aten.sum.dim_IntList or not node.args[1] or not shape_of(node.args[0]):
        return None
    dims: Any = node.args[1]
    return sorted(dim % len(shape_of(node.args[0])) for dim in dims)


def is_dot(node: Node) -> bool:
    """Whether it sums over the last dimensions of each row."""
    if not (dims := summed_dims(node)):
        return node.target is sampled_dot.OPERATOR
    return dims[0] > 0 and dims == list(range(dims[0], len(shape_of(node.args[0]))))


def _too_deep(graph: Graph) -> set[Node]:
    """Where to cut long chains, so that lifting stays within Python's recursion limit."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) or (
            forms.is_tensor(node) and forms.reshaped_from(node)
        ):
            depths[node] = 1 + max((depths.get(n, 0) % _MOST_DEPTH for n in node.all_input_nodes), default=0)
    return {node for node, depth in depths.items() if depth == _MOST_DEPTH}


def overwritten_in(graph: Graph) -> set[int]:
    """The storages that it writes in place."""
    writers = [node for node in graph.nodes if writes_to_an_argument(node.target)]
    targets = [node.args[0] for node in writers if node.args and forms.is_tensor(node.args[0])]
    return {storage_of(value_of(node)) for node in targets}


class Lifter:
    """`stored` nodes are read from memory. A node always lifts to the same steps, whatever reads it."""

    def __init__(self, graph: Graph, stored: Set[Node]) -> None:
        self.expressions = Expressions()
        self._stored = stored | _too_deep(graph)
        self._known: dict[tuple[Node, Layout, Place, torch.dtype], Lifted] = {}
        self._overwritten = overwritten_in(graph)

    def is_overwritten(self, node: Node) -> bool:
        """Backward must not come to read an input that forward changes in place."""
        return storage_of(value_of(node)) in self._overwritten

    def lift(self, node: Node, layout: Layout, acc: torch.dtype, place: Place = ENTRY) -> Lifted:
        key = node, layout, place, acc
        if key not in self._known:
            try:
                lifted = self._computed(node, layout, acc, place)
            except _DoesNotFit:
                lifted = Lifted(self.expressions.load(node, place, layout))
            self._known[key] = lifted
        return self._known[key]

    def terms(self, gather: Gather, layout: Layout, acc: torch.dtype) -> Lifted:
        parts = [self.lift(gather.source, layout, acc, gather.by or ENTRY)]
        term = parts[0].term
        if gather.weights:
            parts.append(self.lift(gather.weights, Layout(1, 1), acc))
            term = self.expressions.apply("mul", parts[-1].term, term)
        if gather.mask:
            parts.append(self.lift(gather.mask, Layout(1, 1), acc))
            term = self.expressions.apply("where", parts[-1].term, term, 0.0)
        return self._joined(term, parts)

    @staticmethod
    def _joined(term: Term, parts: Sequence[Lifted]) -> Lifted:
        nothing = frozenset[Node]()
        return Lifted(
            term, nothing.union(*(p.nodes for p in parts)), nothing.union(*(p.wide_nodes for p in parts))
        )

    def _computed(self, node: Node, layout: Layout, acc: torch.dtype, place: Place) -> Lifted:
        if (constant := forms.filling_of(node)) is not None:
            return Lifted(constant)
        if node in self._stored:
            raise _DoesNotFit
        if (source := forms.reshaped_from(node)) and not self.is_overwritten(source):
            return self.lift(source, layout, acc, place)
        if operation_of(node) is aten.expand:
            return self._argument(node, node.args[0], layout, acc, place)
        lifted = self._by_operation(node, layout, acc, place)
        term = lifted.term
        reads = [*(load.source for load in loads_of(term)), *(index.node for index in indices_of(term))]
        if (
            len(parts_of(term)) > _MOST_PARTS
            or len(dots_of(term)) > _MOST_DOTS
            or len(indices_of(term)) > _MOST_INDICES
            or any(map(self.is_overwritten, reads))
        ):
            raise _DoesNotFit
        own = frozenset([node])
        return self._joined(
            term, [lifted, Lifted(term, own, own if place == ENTRY and is_wide(term) else frozenset())]
        )

    def _by_operation(self, node: Node, layout: Layout, acc: torch.dtype, place: Place) -> Lifted:
        if (
            place == ENTRY
            and (gather := forms.gather_of(node))
            and computable([gather.source, gather.weights], acc)
        ):
            lifted = self.terms(gather, layout, acc)
            return lifted._replace(term=self._cast(node, gather.source, lifted.term, acc))
        if place == ENTRY and is_dot(node) and layout.width == 1:
            return self._dot(node, layout, acc)
        if place == WHOLE or not can_translate(node, acc, moves_numbers=True) or is_random_mask(node):
            raise _DoesNotFit
        if isinstance(place, Index) and not _folds_into_gather(node, layout):
            raise _DoesNotFit
        parts: list[Lifted] = []

        def argument(x: Any) -> Term:
            if not isinstance(x, Node):
                return float(x)
            parts.append(self._argument(node, x, layout, acc, place))
            # What is compared may have been stored, and so rounded, on one side.
            return self._rounded(parts[-1].term, value_of(x).dtype, acc) if compares(node) else parts[-1].term

        if operation_of(node) is CAST:
            return self._joined(self._cast(node, node.args[0], argument(node.args[0]), acc), parts)
        return self._joined(translate(node, self.expressions.apply, argument), parts)

    def _rounded(self, term: Term, dtype: torch.dtype, acc: torch.dtype) -> Term:
        narrower = dtype != acc and dtype in (torch.float32, *HALF)
        return self.expressions.apply(f"to_{name_of(dtype)}", term) if narrower else term

    def _cast(self, node: Node, source: Any, term: Term, acc: torch.dtype) -> Term:
        """Only a cast that the program wrote rounds. The others come from decompositions."""
        written = getattr(node.meta.get("original_aten"), "overloadpacket", None) is aten._to_copy
        changes = value_of(source).dtype not in (torch.bool, value_of(node).dtype)
        return self._rounded(term, value_of(node).dtype, acc) if written and changes else term

    def _argument(self, node: Node, x: Any, layout: Layout, acc: torch.dtype, place: Place) -> Lifted:
        whole, part = shape_of(node), shape_of(x)
        has_rows = place != WHOLE and len(part) == len(whole) and part[0] == whole[0]
        part = (1,) * (len(whole) - len(part)) + part
        if place != WHOLE:
            if not has_rows and part[0] != 1:
                raise _DoesNotFit
            whole, part = whole[1:], part[1:]
        if any(n not in (1, m) for n, m in zip(part, whole, strict=True)):
            raise _DoesNotFit
        return self.lift(x, _layout_of_part(whole, layout, part), acc, place if has_rows else WHOLE)

    def _dot(self, node: Node, layout: Layout, acc: torch.dtype) -> Lifted:
        primitive = node.target is sampled_dot.OPERATOR
        inputs: Any = node.args[3:5] if primitive else node.args[:1]
        if not computable(inputs, acc):
            raise _DoesNotFit
        shape, dims = shape_of(inputs[0]), summed_dims(node) or [1]
        inner = Layout(layout.heads, math.prod(shape[dims[0] :]))
        if inner.width == 0:
            raise _DoesNotFit
        if primitive:
            if not (indices := forms.matrix_indices(node, shape[0], shape_of(inputs[1])[0])):
                raise _DoesNotFit
            parts = [
                self.lift(x, inner, acc, index or ENTRY) for x, index in zip(inputs, indices, strict=True)
            ]
            lifted = self._joined(self.expressions.apply("mul", parts[0].term, parts[1].term), parts)
        else:
            lifted = self.lift(inputs[0], inner, acc)
        if inner.width == 1:
            return lifted
        if not (gathers_rows(lifted.term) and is_wide(lifted.term)):
            raise _DoesNotFit
        return lifted._replace(term=self.expressions.apply(SUM_WIDTH, lifted.term))


def computable(nodes: Sequence[Node | None], acc: torch.dtype) -> bool:
    return all(n is None or value_of(n).dtype in (acc, torch.float32, torch.bool, *HALF) for n in nodes)


def is_random_mask(node: Node) -> bool:
    """Dropout's is a quarter of the size of the numbers that it comes from."""
    tags = [tag for x in node.all_input_nodes for tag in getattr(x.target, "tags", ())]
    return compares(node) and torch.Tag.nondeterministic_seeded in tags


def _folds_into_gather(node: Node, layout: Layout) -> bool:
    """Whether computing a table's rows again for each entry beats writing the table."""
    if layout.width == 1:  # as little as lets the denominator of a softmax show
        return operation_of(node) in (aten.add, aten.clamp_min) and len(node.all_input_nodes) == 1
    while torch.Tag.pointwise in getattr(node.target, "tags", ()):
        tables = [x for x in node.all_input_nodes if forms.is_tensor(x) and shape_of(x) == shape_of(node)]
        if operation_of(node) not in _CHEAP or len(node.users) > 1 or len(tables) != 1:
            return False
        node = forms.unreshaped(tables[0])
    return forms.scatter_of(node) is None  # whose epilogue would take it
