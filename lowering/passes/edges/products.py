"""Moves matrix products from the edges to the nodes, which are fewer.

    cat([x[i], x[j] - x[i], e]) @ W   =   (x @ (W1 - W2))[i] + (x @ W2)[j] + e @ W3
    scatter(h @ W, i)                 =   scatter(h, i) @ W
    g.T @ x[j]                        =   scatter(g, j).T @ x
    ((e @ W) * q[i]).sum(-1)          =   (e * (q @ W.T)[i]).sum(-1)

Each rule's derivative is made of the others, so they serve forward and backward alike. Products on the nodes
are taken in the accumulation dtype. What stays on the edges is left to `tiles`.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.blocks import (
    Block,
    blocks_of,
    has_static_rows,
    one_step,
    selected_by,
)
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import Index, Product, Size, columns_of, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.lifting import summed_dims
from sparse_dispatch.lowering.passes.edges.rewriting import Rewriter, plain_sum
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous

aten = torch.ops.aten

_MOST_ROUNDS = 4

Placed = tuple[int, Node]  # a matrix, and the column at which it starts


def _grouped(blocks: Iterable[Block], key: Callable[[Block], object]) -> list[list[Block]]:
    groups = defaultdict(list)
    for block in blocks:
        groups[key(block)].append(block)
    return list(groups.values())


class _Mover(Rewriter):
    def __init__(self, graph: Graph, edge_counts: set[Size]) -> None:
        super().__init__(graph)
        self._edge_counts = edge_counts

    def _is_on_edges(self, node: Any) -> bool:
        return has_static_rows(node) and shape_of(node)[0] in self._edge_counts

    def _pays(self, edges: Node, nodes: Node, inner: int, columns: int) -> bool:
        degree = forms.degree_of(edges, nodes)
        choice = choices.moving_a_product(degree, inner, columns, self._acc.itemsize)
        self._tell(choice)
        return choice.chosen == choices.ON_NODES

    def _split_gathers(self, x: Node, columns: int) -> tuple[list[list[Block]], list[Block]]:
        """For a product with this many columns: the blocks to move, by table and index, and the others."""

        def is_moved(block: Block) -> bool:
            found = self._gather_of(block.source)
            return bool(found and self._pays(x, found[0], block.width, columns))

        blocks = blocks_of(x, value_of(x).dtype, is_moved, all)
        moved = _grouped(
            filter(is_moved, blocks), lambda b: (self._gather_of(b.source), b.offset, b.width, b.scale)
        )
        return moved, [block for block in blocks if not is_moved(block)]

    def _slice(self, x: Node, dim: int, start: int, count: int) -> Node:
        return x if count == shape_of(x)[dim] else self.call(aten.slice.Tensor, x, dim, start, start + count)

    def _columns(self, x: Node, block: Block) -> Node:
        return self._slice(self._matrix(x), 1, block.offset, block.width)

    def _value(self, block: Block, dtype: torch.dtype) -> Node:
        return self.cast(
            self._times(self._times(self._columns(block.source, block), block.number), block.scale), dtype
        )

    def _assembled(self, parts: Sequence[Placed]) -> Node:
        """Side by side, and added where they overlap."""
        bounds = sorted({n for start, x in parts for n in (start, start + columns_of(x))})
        stripes = [
            self._total(
                self._slice(x, 1, first - start, last - first)
                for start, x in parts
                if start <= first < start + columns_of(x)
            )
            for first, last in itertools.pairwise(bounds)
        ]
        return stripes[0] if len(stripes) == 1 else self.call(aten.cat.default, stripes, 1)

    def _product_in(self, block: Block) -> Product | None:
        product = forms.product_of(block.source)
        return product if product and has_static_rows(product.left) and self._is_stable(*product) else None

    def _weight_and_bias(self, block: Block) -> tuple[Node, Node | None]:
        """Of the block's own columns of its product, with its number."""
        _, weight, bias = self._product_in(block)  # type: ignore[misc]

        def own(x: Node) -> Node:
            return self._times(self._slice(x, len(shape_of(x)) - 1, block.offset, block.width), block.number)

        return own(weight), bias and own(bias)

    def _dot_with_gather(self, node: Node) -> tuple[Node, Node] | None:
        """Of (a * q[i]).sum(-1): a, and q[i]."""
        both: Any = node.args[0] if summed_dims(node) == [1] else None
        if not self._is_on_edges(both) or both.target is not aten.mul.Tensor or len(shape_of(both)) != 2:
            return None
        if not all(forms.is_tensor(x) and shape_of(x) == shape_of(both) for x in both.args):
            return None
        for other, gathered in (both.args, both.args[::-1]):
            if self._gather_of(forms.unreshaped(gathered)):
                return other, forms.unreshaped(gathered)
        return None

    def _can_vanish(self, product: Node) -> bool:
        """Whether only sums and dots read it, so that moving it saves computing it on the edges."""
        seen: set[Node] = set()
        pending = [product]
        while pending:
            for user in (node := pending.pop()).users.keys() - seen:
                seen.add(user)
                summed, step = plain_sum(user), one_step(user, value_of(product).dtype)
                if step and all(block.scale is not node for block in step):
                    pending.append(user)
                elif not (summed and summed[0] is node) and not all(
                    (dot := self._dot_with_gather(x)) and dot[0] is node for x in user.users or [user]
                ):
                    return False
        return True

    def select_from_weights(self, node: Node) -> Node | None:
        """(h @ W)[:, a:b] is h @ W[:, a:b], and each such part can then go its own way."""
        if not self._is_on_edges(node) or not selected_by(node) or forms.reshaped_from(node):
            return None

        def is_part(block: Block) -> bool:
            return bool(self._product_in(block)) and block.width < columns_of(block.source)

        def value(block: Block) -> Node:
            if not (product := self._product_in(block)):
                return self._value(block, self._acc)
            dtype = value_of(block.source).dtype
            return self._times(self._mm(product.left, *self._weight_and_bias(block), dtype), block.scale)

        blocks = blocks_of(node, value_of(node).dtype, is_part, any)
        return self._assembled([(b.start, value(b)) for b in blocks]) if any(map(is_part, blocks)) else None

    def multiply_before_gathering(self, node: Node) -> Node | None:
        product = forms.product_of(node)
        if not product or not self._is_on_edges(product.left):
            return None
        (x, weight, bias), dtype = product, value_of(node).dtype
        moved, rest = self._split_gathers(x, columns_of(node))
        if not moved and len(rest) == 1:
            return None

        def rows_for(block: Block) -> Node:
            return self._slice(weight, 0, block.start, block.width)

        tables: dict[tuple[Index, Node | None], list[Node]] = defaultdict(list)
        for blocks in moved:
            first = blocks[0]
            table, index = self._gather_of(first.source)  # type: ignore[misc]
            rows = self._total(self._times(self.cast(rows_for(b), self._acc), b.number) for b in blocks)
            own_bias, bias = (None, bias) if first.scale else (bias, None)
            tables[index, first.scale].append(self._mm(self._columns(table, first), rows, own_bias))
        terms = [self._times(self.gather(self._total(t), i), scale) for (i, scale), t in tables.items()]
        terms += [self._mm(self._value(block, dtype), rows_for(block), dtype=dtype) for block in rest]
        return self._total([*terms, *filter(None, [bias])])

    def multiply_the_other_side(self, node: Node) -> Node | None:
        if not (dot := self._dot_with_gather(node)):
            return None
        whole, (table, index) = forms.unreshaped(dot[0]), self._gather_of(dot[1])  # type: ignore[misc]
        product = self._product_in(Block(whole, 0, 0, columns_of(whole)))
        if not product or not self._can_vanish(whole):
            return None
        (x, weight, bias), table = product, self._matrix(table)
        if not self._pays(x, table, columns_of(whole), columns_of(x)):
            return None
        moved = self.gather(self._mm(table, self._transposed(weight)), index)
        dots = self.call(aten.sum.dim_IntList, self.call(aten.mul.Tensor, x, moved), [1], True)
        shifts = (
            [self.gather(self._mm(table, self.view(bias, [columns_of(whole), 1])), index)] if bias else []
        )
        return self._total([dots, *shifts])

    def multiply_after_summing(self, node: Node) -> Node | None:
        if not (found := plain_sum(node)) or not self._is_on_edges(found[0]):
            return None
        terms, index, start = found

        def is_moved(block: Block) -> bool:
            if not (product := self._product_in(block)) or not self._can_vanish(block.source):
                return False
            return self._pays(terms, node, block.width, columns_of(product.left))

        blocks = blocks_of(terms, value_of(node).dtype, is_moved, any)
        moved, rest = [b for b in blocks if is_moved(b)], [b for b in blocks if not is_moved(b)]
        if not moved:
            return None
        parts = [(0, self._matrix(start))] if start else []
        for group in _grouped(moved, lambda b: (b.source.args[-2], b.start, b.width, b.scale)):
            first, (weights, biases) = group[0], zip(*map(self._weight_and_bias, group), strict=True)
            sums = self._summed(first.source.args[-2], index, first.scale)  # type: ignore[arg-type]
            parts.append((first.start, self._mm(sums, self._total(weights))))
            for bias in filter(None, biases):
                counts = self._summed(None, index, first.scale)
                parts.append((first.start, self.call(aten.mul.Tensor, counts, bias)))
        for group in _grouped(rest, lambda b: (b.start, b.width)):
            others = self._total(self._value(block, self._acc) for block in group)
            parts.append((group[0].start, self._summed(others, index)))
        return self._assembled(parts)

    def sum_before_multiplying(self, node: Node) -> Node | None:
        if not (sides := forms.outer_sum_of(node)) or not all(map(self._is_on_edges, sides)):
            return None
        dtype = value_of(node).dtype
        for other, x in (sides, sides[::-1]):
            moved, rest = self._split_gathers(x, columns_of(other))
            if moved or len(rest) > 1:
                break
        else:
            return None
        parts = [
            (b.start, self._mm(self._transposed(other), self._value(b, dtype), dtype=dtype)) for b in rest
        ]
        for blocks in moved:
            table, index = self._gather_of(blocks[0].source)  # type: ignore[misc]
            sums = self._summed(other, index, blocks[0].scale)
            product = self._mm(
                self._transposed(sums), self._rows_read(self._columns(table, blocks[0]), index)
            )
            parts += [(block.start, self._times(product, block.number)) for block in blocks]
        whole = self._assembled(parts)
        return whole if other is sides[0] else self.contiguous(self._transposed(whole))

    def sum_the_sums(self, node: Node) -> Node | None:
        """The gradient of a bias, from sums that its product's gradient has made."""
        terms: Any = node.args[0] if summed_dims(node) == [0] else None
        if not self._is_on_edges(terms) or not forms.is_backward(node):
            return None
        for sums in self._sums.values():
            found = plain_sum(sums)
            if found and forms.unreshaped(found[0]) is forms.unreshaped(terms):
                return (
                    self.call(aten.sum.dim_IntList, sums, [0])
                    if is_surely_contiguous(value_of(node))
                    else None
                )
        return None


_RULES = (
    _Mover.select_from_weights,
    _Mover.multiply_before_gathering,
    _Mover.multiply_the_other_side,
    _Mover.multiply_after_summing,
    _Mover.sum_before_multiplying,
)


def move_products(graph: Graph) -> None:
    products = [node for node in graph.nodes if forms.product_of(node)]
    edge_counts = forms.edge_counts(graph) if products else set()
    edge_counts |= forms.large_node_counts(graph, edge_counts)
    if not any(shape_of(node)[0] in edge_counts for node in products):
        return
    Builder(graph).take_sizes_early()
    graph.eliminate_dead_code()
    for _ in range(_MOST_ROUNDS):
        if not sum(_Mover(graph, edge_counts).sweep(rule) for rule in _RULES):
            break
    _Mover(graph, edge_counts).sweep(_Mover.sum_the_sums)
