"""From the nodes of a region to expressions, each with the level at which it can be computed.

A level counts the kernels that must have finished before: a gather from a scatter's result is one above that
scatter, and so is whatever comes back from Inductor's own code.
"""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from sparse_dispatch.lowering.dtypes import FLOATS, name_of
from sparse_dispatch.lowering.ir.edge_program import ENTRY, OUTER, SUM_ALL
from sparse_dispatch.lowering.ir.expressions import Expression, Expressions, Layout, Term
from sparse_dispatch.lowering.ir.operations import PRODUCT, REPEAT, SUM_GROUPS, width_of
from sparse_dispatch.lowering.ir.program import WHOLE
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import Index, columns_of, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.planned import Place
from sparse_dispatch.lowering.passes.pointwise import CAST, operation_of, translate
from sparse_dispatch.lowering.passes.tiles.regions import NARROW, Region, RowReduction, row_reduction_of

BACKWARD = 1 << 20  # its first level


class Reduction(NamedTuple):
    """A result of a tile program; see Note [Tile programs]."""

    kind: str
    terms: tuple[Expression, ...]
    by: Index | None = None


class Translation:
    def __init__(self, builder: Builder, region: Region) -> None:
        self.builder, self.region, self._expressions = builder, region, Expressions()
        self.values: dict[Node, Expression] = {}
        self.reductions: dict[Node, list[Reduction]] = {}
        self.levels: dict[Node, int] = {}  # of the kernel that gives a value or a reduction
        self.widths: dict[Expression, int] = {}
        self.origins: dict[Expression, Node] = {}
        self._term_levels: dict[Expression, int] = {}
        self._ready: dict[Node, int] = {}  # the first level that can read a node from memory
        for node in list(builder.graph.nodes):
            self._node = node
            floor = BACKWARD if forms.is_backward(node) or forms.is_incoming_gradient(node) else 0
            if terms := self._translate(node):
                indices = [r.by.node for r in self.reductions.get(node, ()) if r.by]
                self.levels[node] = max(floor, *map(self._level_of, terms), *map(self._ready_of, indices))
            ready = max((self._ready[x] for x in node.all_input_nodes), default=0)
            if node in self.levels:  # what a scatter starts from is taken in afterwards
                start = (scatter := forms.scatter_of(node)) and scatter.start
                ready = max(self.levels[node] + 1, self._ready[start] if start else 0)
            self._ready[node] = max(ready, floor)

    def _ready_of(self, node: Node) -> int:
        if node not in self._ready:  # it is new
            self._ready[node] = max(map(self._ready_of, node.all_input_nodes), default=0)
        return self._ready[node]

    def _level_of(self, term: Term) -> int:
        return self._term_levels[term] if isinstance(term, Expression) else 0

    def _noted(self, term: Expression, width: int, level: int) -> Expression:
        self.widths[term], self._term_levels[term] = width, level
        self.origins.setdefault(term, self._node)
        return term

    def _load(self, source: Node, place: Place, width: int) -> Expression:
        level = max(self._ready_of(source), self._ready_of(place.node) if isinstance(place, Index) else 0)
        return self._noted(self._expressions.load(source, place, Layout(1, width)), width, level)

    def _apply(self, operation: str, *arguments: Term) -> Term:
        term = self._expressions.apply(operation, *arguments)
        if not isinstance(term, Expression) or term in self.widths:
            return term
        widths = [self.widths[a] if isinstance(a, Expression) else 1 for a in arguments]
        width = width_of(operation, arguments, widths, max(widths))
        return self._noted(term, width, max(map(self._level_of, arguments)))

    def _widened(self, term: Term, columns: int) -> Expression:
        wide: Any = term if isinstance(term, Expression) else self._apply("add", term, -0.0)
        times = columns // self.widths[wide]
        return wide if times == 1 else self._apply(REPEAT, wide, float(times))  # type: ignore[return-value]

    def _rounded(self, term: Term, node: Node) -> Term:
        """As eager mode does, so that a value is the same whether it is stored or computed again."""
        dtype = value_of(node).dtype
        return (
            self._apply(f"to_{name_of(dtype)}", term)
            if dtype in FLOATS and dtype != self.region.acc
            else term
        )

    def _rows(self, node: Node) -> Term:
        """It may be narrower than the node, whose columns then repeat it."""
        if (number := forms.filling_of(node)) is not None:
            return number
        if node in self.values:
            return self.values[node]
        if source := self.region.viewed(node):
            return self._rows(source)
        gather = forms.gather_of(node)
        if (
            gather
            and gather.by
            and not gather.weights
            and value_of(gather.source).dtype == value_of(node).dtype
        ):
            return self._load(gather.source, gather.by, columns_of(node))
        return self._load(node, ENTRY, columns_of(node))

    def _shared(self, x: Node, node: Node) -> Term:
        if (number := forms.filling_of(x)) is not None:
            return number
        if (size := math.prod(shape_of(x))) not in (1, columns_of(node)):
            with self.builder.before(node):
                x, size = self.builder.expanded(x, [1, *shape_of(node)[1:]]), columns_of(node)
        return self._load(x, WHOLE, size)

    def _argument(self, x: Any, node: Node) -> Term:
        if not isinstance(x, Node):
            return float(x)
        term = self._shared(x, node) if self.region.is_shared(x, node) else self._rows(x)
        is_one_number = not isinstance(term, Expression) or self.widths[term] == 1
        return term if is_one_number else self._widened(term, columns_of(node))

    def _whole_rows(self, node: Node) -> Expression:
        return self._widened(self._rows(node), columns_of(node))

    def _row_reduction(self, reduction: RowReduction) -> Term:
        x, count = self._whole_rows(reduction.source), float(reduction.width)
        if reduction.is_variance:
            mean = self._apply("div", self._apply(SUM_GROUPS, x, count), count)
            deviation = self._apply("sub", x, self._widened(mean, self.widths[x]))
            x = self._apply("mul", deviation, deviation)  # type: ignore[assignment]
        total = self._apply(SUM_GROUPS, x, count)
        return total if reduction.divisor == 1 else self._apply("div", total, float(reduction.divisor))

    def _value(self, node: Node) -> Term:
        if product := forms.product_of(node):
            weights = self._load(product.right, WHOLE, math.prod(shape_of(product.right)))
            term = self._apply(PRODUCT, self._whole_rows(product.left), weights)
            return self._apply("add", term, self._shared(product.bias, node)) if product.bias else term
        if reduction := row_reduction_of(node):
            return self._row_reduction(reduction)
        if operation_of(node) is CAST:
            return self._argument(node.args[0], node)
        return translate(node, self._apply, lambda x: self._argument(x, node))  # type: ignore[no-any-return]

    def _reductions(self, node: Node, terms: tuple[Expression, ...]) -> list[Reduction]:
        """A scatter that is no sum also counts, to know its empty rows."""
        if not (scatter := forms.scatter_of(node)):
            return [Reduction(OUTER if len(terms) == 2 else SUM_ALL, terms)]
        if scatter.kind == "min":
            terms = (self._widened(self._apply("neg", *terms), self.widths[terms[0]]),)
        own = Reduction("max" if scatter.kind in ("max", "min") else "sum", terms, scatter.by)
        return (
            [own] if scatter.kind == "sum" else [own, Reduction("sum", (self._widened(1.0, 1),), scatter.by)]
        )

    def _translate(self, node: Node) -> tuple[Expression, ...]:
        """What a kernel must compute for the node, if one does."""
        region = self.region
        if rows := region.rows_reduced_by(node):
            if node in region.nodes or self._is_gathered_already(node, rows) or self._sums_own(node, rows):
                self.reductions[node] = self._reductions(node, terms := tuple(map(self._whole_rows, rows)))
                return terms
        elif (rows := region.rows_read_by(node)) is not None:
            inside = [self._level_of(self.values[x]) for x in map(region.unviewed, rows) if x in self.values]
            if node in region.nodes or (inside and columns_of(node) <= NARROW):
                term = self._widened(self._rounded(self._value(node), node), columns_of(node))
                # Narrow work that waits for another kernel is better done by an edge program.
                if node in region.nodes or self._level_of(term) == max(inside):
                    self.values[node] = term
                    return (term,)
        return ()

    def _is_gathered_already(self, node: Node, rows: list[Node]) -> bool:
        """Such as the gradient of the bias that is added last."""
        source = self.region.unviewed(rows[0])
        if len(rows) > 1 or not forms.gather_of(source) or not forms.is_backward(node):
            return False
        if columns_of(source) <= NARROW:
            return False
        return any(source in map(self.region.unviewed, x.all_input_nodes) for x in self.values)

    def _sums_own(self, node: Node, rows: list[Node]) -> bool:
        """Whether it adds up a narrow value that a tile has, such as the force along an edge."""
        kind = scatter.kind if (scatter := forms.scatter_of(node)) else None
        return kind == "sum" and self.region.unviewed(rows[0]) in self.values
