"""The wide tensors on the edges that a tile program can compute together with a product."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.kernels.select import runs_cpp, runs_triton
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.forms import Size, columns_of, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.lifting import is_random_mask, overwritten_in
from sparse_dispatch.lowering.passes.pointwise import can_translate, operation_of
from sparse_dispatch.lowering.torch_internals import hint_of, is_surely_contiguous, storage_of

aten = torch.ops.aten

NARROW = 8  # columns, such as one for each head: storing them costs less than computing them again
# Beyond these, the weights leave the cache or the registers, and computing again costs more than storing.
_WIDEST_ON_CPU, _WIDEST_ON_GPU = 256, 128
# MKL is quicker at wider products, which pays for as long as their rows stay in the last-level cache.
_WIDEST_ON_FEW_NODES, _FEW_NODES = 128, 1 << 15


class Region(NamedTuple):
    nnz: Size
    acc: torch.dtype
    widest: int
    nodes: frozenset[Node] = frozenset()

    def holds_rows(self, node: Any) -> bool:
        if not forms.is_tensor(node) or shape_of(node)[:1] != (self.nnz,):
            return False
        is_static = all(isinstance(n, int) and n for n in shape_of(node)[1:])
        return is_static and columns_of(node) <= 4 * self.widest and self.can_read(node)

    def can_read(self, node: Node) -> bool:
        dtype = value_of(node).dtype
        return dtype == torch.bool or (dtype in FLOATS and accumulation_dtype(dtype, self.acc) == self.acc)

    def fits(self, *matrices: Node) -> bool:
        return all(self.holds_rows(x) and columns_of(x) <= self.widest for x in matrices)

    def repeats(self, part: Any, whole: Node) -> int | None:
        """How often each column of `part` repeats when it is broadcast. None unless only its last ones do."""
        mine, all_ = shape_of(part), shape_of(whole)
        if not self.holds_rows(part) or len(mine) != len(all_):
            return None
        split = next((dim for dim in range(len(mine)) if mine[dim] != all_[dim]), len(mine))
        return math.prod(all_[split:]) if math.prod(mine[split:]) == 1 else None

    def is_shared(self, part: Node, whole: Node) -> bool:
        """Whether every edge has the same row of it."""
        return self.can_read(part) and (len(shape_of(part)) < len(shape_of(whole)) or shape_of(part)[0] == 1)

    def viewed(self, node: Node) -> Node | None:
        """What it is a reshape or a broadcast of."""
        if operation_of(node) is aten.expand and self.repeats(node.args[0], node):
            return node.args[0]  # type: ignore[return-value]
        return source if (source := forms.reshaped_from(node)) and self.holds_rows(source) else None

    def unviewed(self, node: Node) -> Node:
        while source := self.viewed(node):
            node = source
        return node

    def rows_read_by(self, node: Node) -> list[Node] | None:
        """None unless a tile program can compute each of its rows from the same row of these."""
        if (
            node.op != "call_function"
            or not self.holds_rows(node)
            or not is_surely_contiguous(value_of(node))
        ):
            return None
        if product := forms.product_of(node):
            return [product.left] if self.fits(product.left, node) else None
        if reduction := row_reduction_of(node):
            return [reduction.source] if self.holds_rows(reduction.source) else None
        if not can_translate(node, self.acc, moves_numbers=True) or is_random_mask(node):
            return None
        rows = [x for x in node.all_input_nodes if not self.is_shared(x, node)]
        return rows if all(self.repeats(x, node) for x in rows) else None

    def rows_reduced_by(self, node: Node) -> list[Node] | None:
        """None unless a tile program can compute it from these, by a scatter or a sum over all edges."""
        if not forms.is_tensor(node) or value_of(node).dtype not in FLOATS or not self.can_read(node):
            return None
        if not is_surely_contiguous(value_of(node)):
            return None
        if sides := forms.outer_sum_of(node):
            return list(sides) if self.fits(*sides) else None
        if scatter := forms.scatter_of(node):
            source = None if any(scatter.terms[1:]) else scatter.terms.source
        else:
            source = node.args[0] if 0 in dims_summed_by(node) else None  # type: ignore[assignment]
        return [source] if source and self.holds_rows(source) else None


class RowReduction(NamedTuple):
    """Of every `width` columns: the sum of them, or of their squared deviations, over a divisor."""

    source: Node
    width: int
    divisor: float
    is_variance: bool = False


def _dims(node: Node) -> list[int]:
    rank = len(shape_of(node.args[0]))
    dims: Any = (*node.args, None)[1]
    return sorted(dim % rank for dim in dims or range(rank)) if rank else []


def dims_summed_by(node: Node) -> list[int]:
    return _dims(node) if node.target in (aten.sum.dim_IntList, aten.sum.default) else []


def row_reduction_of(node: Node) -> RowReduction | None:
    call: Any = node.args[0] if node.target is operator.getitem else node
    if getattr(call, "target", None) not in (
        aten.sum.dim_IntList,
        aten.mean.dim,
        aten.var_mean.correction,
        aten.var.correction,
    ):
        return None
    source, dims = call.args[0], _dims(call)
    if not dims or not dims[0] or dims != list(range(dims[0], len(shape_of(source)))):
        return None
    count = math.prod(shape_of(source)[dims[0] :])
    if call.target is aten.var.correction or (call is not node and node.args[1] == 0):
        correction = call.kwargs.get("correction")
        return RowReduction(source, count, max(count - (1 if correction is None else correction), 0), True)
    return RowReduction(source, count, 1 if call.target is aten.sum.dim_IntList else count)


def _limits_for(product: Node, nnz: Size) -> Region | str:
    """Or why the product's device has no tiles."""
    x = value_of(product)
    acc = accumulation_dtype(x.dtype)
    if not runs_triton(x.device):
        return Region(nnz, acc, _WIDEST_ON_CPU) if runs_cpp(x) else "its device has no kernel for tiles"
    if torch.are_deterministic_algorithms_enabled():
        return "on a GPU, tiles add in an order that is not deterministic"
    return Region(nnz, acc, _WIDEST_ON_GPU) if acc == torch.float32 else "on a GPU, tiles have no float64"


def _tell(product: Node, chosen: str, remark: str) -> None:
    if not forms.is_backward(product):
        choices.tell(choices.Choice("product", chosen, {}, remark=remark), product.meta.get("stack_trace"))


class _Search:
    def __init__(self, graph: Graph, region: Region, of_edges: bool) -> None:
        self._of_edges = of_edges
        self.region, self._overwritten = region, overwritten_in(graph)
        self._inputs = {node: rows for node in graph.nodes if (rows := region.rows_read_by(node)) is not None}
        self._reduced = {node: rows for node in graph.nodes if (rows := region.rows_reduced_by(node))}
        self._links: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node, rows in (self._inputs | self._reduced).items():
            for x in map(region.unviewed, rows):
                if x in self._inputs and columns_of(x) > NARROW:
                    self._links[node].append(x)
                    self._links[x].append(node)

    def around(self, product: Node) -> set[Node]:
        found, pending = {product}, [product]
        while pending:
            fresh = [x for x in self._links[pending.pop()] if x not in found]
            found.update(fresh)
            pending += fresh
        return found

    def obstacle(self, product: Node, nodes: set[Node]) -> str | None:
        if product not in self._inputs and product not in self._reduced:
            return f"tiles take fixed widths of up to {self.region.widest}, in one precision"
        read = {self.region.unviewed(x) for node in nodes for x in node.all_input_nodes if forms.is_tensor(x)}
        gathers = [gather for x in read if (gather := forms.gather_of(x))]
        if self._of_edges and not gathers and not any(forms.scatter_of(node) for node in nodes):
            return "no gather or scatter is next to it"
        has_extreme = any(form.kind in ("max", "min") for form in map(forms.scatter_of, nodes) if form)
        if has_extreme and runs_triton(value_of(product).device) and any(map(row_reduction_of, nodes)):
            return (
                "on a GPU, backward could round a sum over the width otherwise, and miss a maximum's winner"
            )
        read |= {x for gather in gathers for x in (gather.source, gather.by and gather.by.node) if x}
        is_stable = self._overwritten.isdisjoint(storage_of(value_of(x)) for x in read)
        return None if is_stable else "the graph overwrites a tensor that it reads"


def region_of(graph: Graph, nnz: Size, of_edges: bool) -> Region | None:
    """On the nodes, tiles spare a CPU the tensors between the layers. They need no gather next to them."""

    def is_on_edges(node: Node) -> bool:
        return bool(forms.product_of(node)) and shape_of((forms.outer_sum_of(node) or [node])[0])[0] == nnz

    if not (products := list(filter(is_on_edges, graph.nodes))):
        return None
    if isinstance(region := _limits_for(products[0], nnz), str):
        _tell(products[0], "stored", region)
        return None
    rows = value_of((forms.outer_sum_of(products[0]) or products)[0]).size(0)
    if not of_edges and (hint_of(rows) or 0) < _FEW_NODES:
        region = region._replace(widest=_WIDEST_ON_FEW_NODES)
    search, taken = _Search(graph, region, of_edges), set[Node]()
    for product in products:
        if product not in taken:
            nodes = search.around(product)
            if obstacle := search.obstacle(product, nodes):
                _tell(product, "stored", obstacle)
                continue
            taken |= nodes
        _tell(product, "in tiles", "its result stays in the cache, and backward computes it again")
    return region._replace(nodes=frozenset(taken)) if taken else None
