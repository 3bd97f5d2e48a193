"""Carries zeros forward through the graph, and then what is read of each tensor backward."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.cost import zeros as costs
from sparse_dispatch.lowering.cost.machine import nominal
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.passes.edges.forms import is_backward, is_tensor, shape_of, value_of
from sparse_dispatch.lowering.passes.zeros import rules, sources
from sparse_dispatch.lowering.passes.zeros.labels import (
    Dims,
    Labelled,
    count,
    free_in,
    fresh,
    indexed_in,
    joined,
    labels_in,
    one_each,
    renamed,
    renaming_to,
)
from sparse_dispatch.lowering.passes.zeros.products import Late, Product
from sparse_dispatch.lowering.passes.zeros.rules import Rules, is_pointwise, operands_of, slice_of
from sparse_dispatch.lowering.passes.zeros.scattered import Scattered, at_own_entries, densified
from sparse_dispatch.lowering.passes.zeros.tensors import Tensors
from sparse_dispatch.lowering.passes.zeros.views import viewed_by

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_REDUCTIONS = (*rules.SUMS, aten.amax.default)
_MOST_SHARE = 0.5  # of a tensor's elements; more are better kept dense


def is_product(node: Node) -> bool:
    return node.target in PRODUCTS and not node.kwargs and value_of(node).dtype in FLOATS


def _passes_reads_to(node: Node) -> list[Node]:
    """The nodes from whose elements a few of this one's can be computed."""
    if not is_tensor(node):
        return []
    if part := slice_of(node):
        return [part[0]]
    is_reduction = node.target in _REDUCTIONS and not node.kwargs
    return operands_of(node) if viewed_by(node) or is_pointwise(node) or is_reduction else []


def _partly_computable(graph: Graph) -> set[Node]:
    """The products that may turn out to be read only in part, and the nodes that pass reads on to them."""
    whole: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target in (*sources.GATHERS, *rules.ABSORBING, *PRODUCTS, aten.sym_size.int):
            continue
        is_split = bool(node.users) and all(is_tensor(user) and slice_of(user) for user in node.users)
        if node in whole or not (is_split or _passes_reads_to(node)):
            whole.update(node.all_input_nodes)
    partial: set[Node] = set()
    for node in graph.nodes:
        if node not in whole and (is_product(node) or partial.intersection(_passes_reads_to(node))):
            partial.add(node)
    return partial


class Analysis:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.build, self.partial = graph, Tensors(graph), _partly_computable(graph)
        self.known: dict[Node, Scattered] = {}
        self.rules = Rules(self.build, self.known, self.partial)
        self.late: Late = {}
        self.replacements: dict[Node, tuple[Dims, Callable[[], Labelled]]] = {}
        self.choices: dict[Node, choices.Choice] = {}
        self.live: set[Node] = set()

    def _share(self, *patterns: Dims) -> float:
        read = sum(self.build.hint(count(free_in(dims))) for dims in patterns)
        return read / self.build.hint(count(labels_in(patterns[0])))

    def _choose(self, node: Node, products: list[Product], remark: str, spares_more: bool) -> choices.Choice:
        if not all(product.has_kernel() for product in products):
            return choices.Choice(costs.QUESTION, costs.COMPUTED, {}, remark="no kernel fits the product")
        *batch, rows, inner = map(self.build.hint, shape_of(node.args[-2]))
        x = value_of(node)
        dense = costs.batched(math.prod(batch), rows, inner, self.build.hint(shape_of(node)[-1]), x.itemsize)
        if x.is_cuda:
            dense = costs.on_a_gpu(dense, x.itemsize, torch.backends.cuda.matmul.fp32_precision == "tf32")
        sparse = [kernel for product in products for kernel in product.kernels()]
        return costs.skipping(nominal(x.device.type), dense, sparse, spares_more, remark)

    def _with_bias(self, node: Node, x: Labelled, dims: Dims) -> Labelled:
        if node.target is not aten.addmm.default:
            return x
        return self.build.pointwise(aten.add.Tensor, x, self.rules.at(node.all_input_nodes[0], dims))

    def _product_of(self, node: Node, side: int, x: Scattered) -> Product:
        other, own = list[Any](node.args)[-1 - side], fresh(shape_of(node))
        *batch, rows, columns = x.dims
        dims = (*batch, own[-2], rows) if side else (*batch, columns, own[-1])
        result = (*batch, own[-2], columns) if side else (*batch, rows, own[-1])
        labels = joined(free_in(x.dims), free_in(dims))
        return Product(self.build, self.late, x.values, Labelled(other, dims), labels, result)

    def _multiply(self, node: Node) -> None:
        """A product with a scattered operand."""
        operands: Any = node.args[-2:]
        found = [(side, x) for side, n in enumerate(operands) if (x := self.known.get(n)) and x.fill == 0]
        if not found:
            return
        side, x = min(found, key=lambda item: self._share(item[1].dims))
        product, share = self._product_of(node, side, x), self._share(x.dims)
        spares_more = operands[1 - side] in self.partial and share <= _MOST_SHARE
        remark = f"at most {costs.percent(share)} of an operand is not zero"
        self.choices[node] = choice = self._choose(node, [product], remark, spares_more)
        if choice.chosen != costs.SKIPPED:
            return
        values, dims = product.values(), product.result
        if indexed_in(dims) and self._share(dims) <= _MOST_SHARE and node.target is not aten.addmm.default:
            self.known[node] = Scattered(dims, values, spares_work=True)
        self.replacements[node] = dims, functools.partial(self._dense_product, node, product, values)

    def _dense_product(self, node: Node, product: Product, values: Labelled) -> Labelled:
        dense = product.dense(values)
        if node.target is not aten.addmm.default:
            return dense
        sums = self.build.arranged(dense, product.result)
        return Labelled(self.build.call(aten.add.Tensor, sums, node.args[0]), product.result)

    def _note(self, node: Node, x: Scattered) -> None:
        """The node itself is replaced only where that keeps a product from being needed whole."""
        inherits = any(self.known[n].spares_work for n in node.all_input_nodes if n in self.known)
        if not indexed_in(x.dims):
            if inherits:
                self.replacements[node] = x.dims, lambda: x.values
            return
        self.known[node] = x._replace(spares_work=x.spares_work or inherits)
        if (x.spares_work and is_pointwise(node)) or (inherits and node.target in rules.SUMS):
            self.replacements[node] = x.dims, functools.partial(densified, self.build, x)

    def _visit(self, node: Node) -> None:
        if is_product(node):
            self._multiply(node)
        elif node.target in sources.GATHERS and (source := node.all_input_nodes[0]) in self.partial:
            if found := sources.gathered_by(self.build, node):
                elements = self.build.read(Labelled(source, found[0]))
                self.replacements[node] = found[1], lambda: elements
        elif (node.target in sources.SOURCES and (x := sources.scattered_by(self.build, node))) or (
            x := self.rules.result_of(node)
        ):
            self._note(node, x)

    def carry_zeros(self) -> None:
        for node in list(self.graph.nodes):
            if node.op == "call_function" and is_tensor(node) and self.build.has_known_sizes(node):
                with self.build.before(node):
                    self._visit(node)

    def _keep(self, node: Node, start: Node) -> None:
        """It and its inputs are needed. The walk back finds that out by itself for those before `start`."""
        pending = [node]
        while pending:
            for x in pending.pop().all_input_nodes:
                if x > start and x not in self.live:
                    self.live.add(x)
                    pending.append(x)

    def _answer(self, node: Node, read: Node, compute: Callable[[], Labelled | None]) -> bool:
        with self.build.before(read):
            if x := compute():
                self.build.answer(read, x)
                self._keep(read, node)
        return x is not None

    def _known_at(self, node: Node, read: Node, earlier: list[Node]) -> Labelled | None:
        """The elements, if the node is scattered at just these, or another read has them."""
        dims = self.build.reads[read][0].dims
        if (x := self.known.get(node)) and (renaming := renaming_to(dims, x.dims)):
            return (values := at_own_entries(self.build, x)) and renamed(values, renaming)
        for source, elements in map(self.build.reads.__getitem__, earlier):
            if renaming := renaming_to(dims, source.dims):
                return renamed(elements, renaming)
        return None

    def _sampled_product(self, node: Node, dims: Dims) -> Product:
        *batch, rows, columns = dims
        left, right = list[Any](node.args)[-2:]
        inner, labels = fresh(shape_of(left))[-1], free_in(dims)
        x, y = Labelled(left, (*batch, rows, inner)), Labelled(right, (*batch, inner, columns))
        return Product(self.build, self.late, x, y, joined(labels, inner), one_each(labels))

    def _computed_at(self, node: Node, dims: Dims) -> Labelled | None:
        build = self.build
        if is_product(node):
            return self._with_bias(node, self._sampled_product(node, dims).values(), dims)
        if is_pointwise(node):
            return build.repeated(node, {x: self.rules.at(x, dims) for x in operands_of(node)})
        if part := slice_of(node):
            source, dim, span = part
            whole = rules.with_dim(dims, dim, source)
            return build.sliced(build.read(Labelled(source, whole)), whole, whole[dim], dims[dim], span)
        source, (reduced, keeps) = node.all_input_nodes[0], rules.reduced_dims(node)
        own, kept = (
            fresh(shape_of(source)),
            iter(dim for at, dim in enumerate(dims) if not (keeps and at in reduced)),
        )
        whole = tuple(own[at] if at in reduced else next(kept) for at in range(len(own)))
        elements = build.read(Labelled(source, whole))
        result = build.reduced(elements, labels_in(own[at] for at in sorted(reduced)), node.target)
        return build.converted(result, value_of(node).dtype)

    def _can_compute(self, node: Node, reads: list[Node]) -> bool:
        patterns = [self.build.reads[read][0].dims for read in reads]
        if node not in self.partial or viewed_by(node) or not self.build.has_known_sizes(node):
            return False
        if (part := slice_of(node)) and not all(rules.is_plain(dims, part[1]) for dims in patterns):
            return False
        if not is_product(node):
            return self._share(*patterns) < 1
        with self.build.before(reads[-1]):
            products = [self._sampled_product(node, dims) for dims in patterns]
        share = self._share(*patterns)
        spares_more = any(x in self.partial for x in node.args[-2:]) and share <= _MOST_SHARE
        remark = f"at most {costs.percent(share)} of a product is read"
        choice = self._choose(node, products, remark, spares_more)
        if node in self.replacements and not costs.is_better(choice, self.choices[node]):
            return False  # an operand's zeros save more
        self.choices[node] = choice
        return choice.chosen == costs.SKIPPED

    def _users_of(self, node: Node) -> list[Node]:
        return sorted(
            user for user in node.users if user in self.live and user.target is not aten.sym_size.int
        )

    def _is_read_of(self, node: Node, user: Node) -> bool:
        is_open = user in self.build.reads and not self.build.is_replaced(user)
        return is_open and self.build.reads[user][0].node is node and node not in user.args[1:]

    def _serve(self, node: Node) -> None:
        reads: list[Node] = []
        for read in filter(functools.partial(self._is_read_of, node), self._users_of(node)):
            if not self._answer(node, read, functools.partial(self._known_at, node, read, reads)):
                reads.append(read)
        if reads and reads == self._users_of(node) and self._can_compute(node, reads):
            for read in reads:
                self._answer(
                    node, read, functools.partial(self._computed_at, node, self.build.reads[read][0].dims)
                )
        elif node in self.replacements and self._users_of(node):
            dims, compute = self.replacements[node]
            with self.build.before(node):
                self.build.replace(node, self.build.laid_out_as(node, compute(), dims))

    def carry_reads(self) -> None:
        node = self.graph.output_node()
        while node.op not in ("root", "placeholder"):
            self._serve(node)
            if self._users_of(node) or node.is_impure():
                self.live.add(node)
            node = node.prev

    def finish(self) -> None:
        """The graph changes only if that saves time."""
        build, needed = self.build, {x for x in self.live if not self.build.is_replaced(x)}
        made = {n: c for n, c in self.choices.items() if (c.chosen == costs.SKIPPED) != (n in needed)}
        if costs.saves_time(made.values()):
            for node, emit in self.late.items():
                if node in needed:
                    with build.before(node):
                        build.replace(node, emit())
            for node, (source, _) in list(build.reads.items()):
                if node in needed:
                    with build.before(node):
                        build.answer(node, build.gathered(source))
            build.commit()
        else:
            made = {node: choice for node, choice in made.items() if choice.chosen != costs.SKIPPED}
            build.discard()
        for node, choice in sorted(made.items(), key=operator.itemgetter(0)):
            remark = choice.remark + ", in backward" * is_backward(node)
            choices.tell(choice._replace(remark=remark), node.meta.get("stack_trace"))


def skip_known_zeros(graph: Graph) -> None:
    targets = {node.target for node in graph.nodes if node.op == "call_function"}
    if targets.intersection(PRODUCTS) and targets.intersection((*sources.SOURCES, *sources.GATHERS)):
        analysis = Analysis(graph)
        analysis.carry_zeros()
        analysis.carry_reads()
        analysis.finish()
