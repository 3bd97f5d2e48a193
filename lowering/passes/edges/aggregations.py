"""Puts a product on the side of an aggregation at which the edges then carry fewer columns.

    aggregate(x) @ W      =   aggregate(x @ W), read in either direction
    g.T @ aggregate(x)    =   aggregate_backwards(g).T @ x
    scatter(t.sum(1))     =   scatter(t).sum(1), as an edge program keeps its heads apart

An aggregation is any chain of weighted sums over neighbours and scalings of rows, such as a mean. The
derivative of each rule is made of the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.blocks import blocks_of, has_static_rows
from sparse_dispatch.lowering.passes.edges.forms import Index, columns_of, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.lifting import summed_dims
from sparse_dispatch.lowering.passes.edges.rewriting import Rewriter, plain_sum
from sparse_dispatch.lowering.passes.pointwise import operation_of

aten = torch.ops.aten


class _Scaling(NamedTuple):
    operator: Any
    factor: Node


class _Hop(NamedTuple):
    source: Index
    target: Index
    weights: Node | None
    degrees: tuple[float, float]  # edges for each source and for each target


class _Chain(NamedTuple):
    start: Node
    links: Sequence[_Scaling | _Hop]

    @property
    def hops(self) -> list[_Hop]:
        return [link for link in self.links if isinstance(link, _Hop)]


def _scaling_of(node: Node) -> tuple[Node, _Scaling] | None:
    if node.target not in (aten.mul.Tensor, aten.div.Tensor) or not all(map(has_static_rows, node.args)):
        return None
    arguments: Any = node.args
    for x, factor in [arguments, arguments[::-1]][: 1 + (node.target is aten.mul.Tensor)]:
        factor = factor.args[0] if operation_of(factor) is aten.expand else factor
        if shape_of(x) == shape_of(node) and shape_of(factor) == (shape_of(node)[0], 1):
            return x, _Scaling(node.target, factor)
    return None


def _is_only_multiplied(node: Node) -> bool:
    passes_on = (aten.permute.default, aten.add.Tensor, aten.view.default, aten.alias.default)
    return all(forms.product_of(x) or (x.target in passes_on and _is_only_multiplied(x)) for x in node.users)


class _Reorderer(Rewriter):
    def _hop_of(self, node: Node) -> tuple[Node, _Hop] | None:
        if not (found := plain_sum(node)) or found[2]:
            return None
        terms, target, _ = found
        first, *others = blocks_of(
            terms, value_of(node).dtype, lambda b: bool(self._gather_of(b.source)), all
        )
        if others or first.number != 1 or not (gather := self._gather_of(first.source)):
            return None
        degrees = forms.degree_of(terms, gather[0]), forms.degree_of(terms, node)
        is_whole = shape_of(gather[0])[1:] == (first.width,) and self._is_stable(first.scale, target.node)
        return (gather[0], _Hop(gather[1], target, first.scale, degrees)) if is_whole else None

    def _chain_to(self, node: Node) -> _Chain:
        links: list[Any] = []
        while len(shape_of(node := forms.unreshaped(node))) == 2:
            found = _scaling_of(node) or self._hop_of(node)
            if not found or not self._is_stable(*node.all_input_nodes):
                break
            node = found[0]
            links.insert(0, found[1])
        return _Chain(node, links)

    def _follow(self, x: Node, links: Sequence[_Scaling | _Hop], backwards: bool = False) -> Node:
        for link in links[::-1] if backwards else links:
            if isinstance(link, _Scaling):
                x = self.call(link.operator, x, link.factor)
            else:
                source, target = link[1::-1] if backwards else link[:2]
                x = self._summed(self.gather(x, source), target, link.weights)
        return x

    def _pays(self, chain: _Chain, inner: int, columns: int, plan: str, has_summand: bool = False) -> bool:
        if not (hops := chain.hops):
            return False
        degrees = hops[0].degrees[0], hops[-1].degrees[1]
        choice = choices.ordering_an_aggregation(
            len(hops), *degrees, inner, columns, self._acc.itemsize, has_summand
        )
        self._tell(choice)
        return choice.chosen == plan

    def _split(self, x: Node, columns: int) -> tuple[_Chain, list[Node]] | None:
        """A chain that had better follow a product with this many columns, and what is added to it."""
        is_sum = x.target is aten.add.Tensor and not x.kwargs
        is_sum = is_sum and all(forms.is_tensor(a) and shape_of(a) == shape_of(x) for a in x.args)
        summands: Any = list(x.args) if is_sum else [x]
        for summand in summands if has_static_rows(x) and columns < columns_of(x) else ():
            chain, others = self._chain_to(summand), [a for a in summands if a is not summand]
            can_vanish = _is_only_multiplied(summand) and len(others) == is_sum
            if can_vanish and self._pays(chain, columns_of(x), columns, choices.MULTIPLY_FIRST, is_sum):
                return chain, others
        return None

    def multiply_first(self, node: Node) -> Node | None:
        if not (product := forms.product_of(node)) or not (
            found := self._split(product.left, columns_of(node))
        ):
            return None
        chain, others = found
        moved = self._follow(self._mm(self._matrix(chain.start), product.right), chain.links)
        return self._total(
            [moved, *(self._mm(x, product.right) for x in others), *filter(None, [product.bias])]
        )

    def aggregate_first(self, node: Node) -> Node | None:
        if not plain_sum(node) or not (product := forms.product_of((chain := self._chain_to(node)).start)):
            return None
        x, weight, bias = product
        if not has_static_rows(x) or columns_of(x) >= columns_of(node) or not self._is_stable(*product):
            return None
        if not self._pays(chain, columns_of(x), columns_of(node), choices.AGGREGATE_FIRST):
            return None
        terms = [self._mm(self._follow(x, chain.links), weight)]
        if bias:
            counts = self._follow(self.full([shape_of(x)[0], 1], 1, self._acc), chain.links)
            terms.append(self.call(aten.mul.Tensor, counts, bias))
        return self._total(terms)

    def aggregate_the_other_side(self, node: Node) -> Node | None:
        sides = forms.outer_sum_of(node)
        for other, x in (sides, sides[::-1]) if sides else ():
            if has_static_rows(other) and (found := self._split(x, columns_of(other))):
                chain, summands = found
                start = self._rows_read(self._matrix(chain.start), chain.hops[0].source)
                moved = self._mm(self._transposed(self._follow(other, chain.links, backwards=True)), start)
                whole = self._total([moved, *(self._mm(self._transposed(other), a) for a in summands)])
                return whole if sides and other is sides[0] else self.contiguous(self._transposed(whole))
        return None

    def sum_heads_last(self, node: Node) -> Node | None:
        if (
            not (found := plain_sum(node))
            or found[2]
            or summed_dims(total := forms.unreshaped(found[0])) != [1]
        ):
            return None
        terms: Any = total.args[0]
        if len(shape_of(terms)) != 3 or not has_static_rows(terms) or forms.degree_of(terms, node) < 1:
            return None
        factors = terms.args if terms.target is aten.mul.Tensor else ()
        if not any(forms.is_tensor(x) and self._gather_of(forms.unreshaped(x)) for x in factors):
            return None
        return self.call(aten.sum.dim_IntList, self.scatter(self.cast(terms, self._acc), found[1]), [1])


def order_aggregations(graph: Graph) -> None:
    if any(map(forms.product_of, graph.nodes)) and forms.edge_counts(graph):
        graph.eliminate_dead_code()
        for rule in (
            _Reorderer.sum_heads_last,
            _Reorderer.multiply_first,
            _Reorderer.aggregate_first,
            _Reorderer.aggregate_the_other_side,
        ):
            _Reorderer(graph).sweep(rule)
