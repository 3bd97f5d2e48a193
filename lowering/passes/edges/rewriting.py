"""What the algebraic rewrites of gathers, sums and products share."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.blocks import has_static_rows
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import Index, columns_of, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.lifting import overwritten_in
from sparse_dispatch.lowering.torch_internals import storage_of

aten = torch.ops.aten


def plain_sum(node: Node) -> tuple[Node, Index, Node | None] | None:
    """What a scatter sums, by which ids, and into what."""
    scatter = forms.scatter_of(node) if has_static_rows(node) else None
    if not scatter or scatter.kind != "sum" or scatter.by.compressed or any(scatter.terms[1:]):
        return None
    return scatter.terms.source, scatter.by, scatter.start


class Rewriter(Builder):
    """A rule is a method that returns what replaces a node, or None."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._overwritten = overwritten_in(graph)
        self._sums: dict[Hashable, Node] = {}
        for node in graph.nodes:
            if (found := plain_sum(node)) and not found[2]:
                self._sums.setdefault(self._sum_key(found[0], found[1], None), node)

    def sweep(self, rule: Callable[[Self, Node], Node | None]) -> bool:
        has_changed = False
        for node in [x for x in self.graph.nodes if has_static_rows(x) and x.op == "call_function"]:
            self._node, self._acc = node, accumulation_dtype(value_of(node).dtype)
            with self.before(node):
                if new := rule(self, node):
                    node.replace_all_uses_with(self.like(new, node))
                    has_changed = True
        if has_changed:
            self.take_sizes_early()
            self.tidy()
        return has_changed

    def _tell(self, choice: choices.Choice) -> None:
        if not forms.is_backward(self._node):
            choices.tell(choice, self._node.meta.get("stack_trace"))

    def _is_stable(self, *nodes: Node | None) -> bool:
        """Backward must not come to read an input that forward changes in place."""
        return all(x is None or storage_of(value_of(x)) not in self._overwritten for x in nodes)

    def _gather_of(self, node: Node) -> tuple[Node, Index] | None:
        """The table and the ids of a plain one."""
        gather = forms.gather_of(node)
        if not gather or not gather.by or gather.by.compressed or gather.weights:
            return None
        return (gather.source, gather.by) if self._is_stable(gather.source, gather.by.node) else None

    def _matrix(self, x: Node) -> Node:
        return self.view(x, [shape_of(x)[0], columns_of(x)])

    def _times(self, x: Node, factor: Node | float | None) -> Node:
        if isinstance(factor, Node):
            return self.call(aten.mul.Tensor, x, self._matrix(factor))
        return x if factor in (None, 1) else self.call(aten.mul.Tensor, x, factor)

    def _total(self, terms: Iterable[Node]) -> Node:
        return functools.reduce(
            functools.partial(self.call, aten.add.Tensor), (self.cast(x, self._acc) for x in terms)
        )

    def _mm(self, left: Node, right: Node, bias: Node | None = None, dtype: Any = None) -> Node:
        operands = [self.cast(x, dtype or self._acc) for x in (bias, left, right) if x]
        return self.call(aten.addmm.default if bias else aten.mm.default, *operands)

    def _transposed(self, x: Node) -> Node:
        return self.call(aten.permute.default, x, [1, 0])

    @staticmethod
    def _sum_key(terms: Node | None, index: Index, scale: Node | None) -> Hashable:
        if terms and forms.filling_of(terms) == 1 and columns_of(terms) == 1:
            terms = None  # a count
        return terms and forms.unreshaped(terms), index, scale and forms.unreshaped(scale)

    def _summed(self, terms: Node | None, index: Index, scale: Node | None = None) -> Node:
        """Without terms, it sums the scale, or counts."""
        known = self._sums.get(key := self._sum_key(terms, index, scale))
        is_too_late = known is not None and forms.is_backward(known) and not forms.is_backward(self._node)
        if known is None or is_too_late or value_of(known).dtype != self._acc or known is self._node:
            x = self._matrix(terms) if terms else self.full([index.nnz, 1], 1, self._acc)
            x = self.cast(self._times(self.cast(x, self._acc), scale), self._acc)
            known = self._sums[key] = self.scatter(x, index)
        return self._matrix(known)

    def _rows_read(self, table: Node, index: Index) -> Node:
        """The others may hold anything, and zero times NaN must not reach a sum."""
        is_read = self.call(aten.gt.Scalar, self._summed(None, index), 0)
        return self.call(aten.where.self, is_read, table, self.full([], 0, value_of(table).dtype))
