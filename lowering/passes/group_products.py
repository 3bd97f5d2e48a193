"""Finds products whose weights are gathered by a type, and their gradients.

before:  y = bmm(x[:, None], weights[types]); dw = scatter(bmm(x[:, :, None], g[:, None]), types)
after:   y = grouped_product(x, [types], weights); dw = grouped_outer(x, [types], g)
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.blocks import has_static_rows
from sparse_dispatch.lowering.passes.edges.forms import Index, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.rewriting import Rewriter, plain_sum
from sparse_dispatch.lowering.primitives import grouped_product

aten = torch.ops.aten

_LEAST_ROWS = 2  # of a type
_GROUPED = choices.Choice("product", "grouped by type", {}, remark="no row gets a copy of the weights")


def _long_dims(node: Node) -> list[int]:
    return [n for n in shape_of(node)[1:] if n != 1]


def _transposed_from(node: Node) -> Node | None:
    """Its input, if it swaps the two long dimensions of each row."""
    if node.target is not aten.permute.default or len(_long_dims(node)) != 2 or forms.reshaped_from(node):
        return None
    arguments: Any = node.args
    return arguments[0] if arguments[1][0] == 0 else None


def _matrices_behind(node: Node, sides: list[int]) -> tuple[Node, bool]:
    """Where its rows come from, as matrices with these sides, and whether they are transposed there."""
    node = forms.unreshaped(node)
    if (source := _transposed_from(node)) and _long_dims(node) == sides:
        source, is_transposed = _matrices_behind(source, sides[::-1])
        return source, not is_transposed
    return node, False


class _Grouper(Rewriter):
    def _fits(self, rows: Node, table: Node, types: Index) -> bool:
        x = value_of(table)
        has_kernel = not runs_triton(x.device) or (x.dtype != torch.float64 and isinstance(types.size, int))
        return has_kernel and not types.compressed and forms.degree_of(rows, table) >= _LEAST_ROWS

    def _grouped(self, operator: Any, x: Node, types: Index, other: Node) -> Node:
        axis = [[part] for part in self.axis(types)]
        return self.call(operator, self._matrix(x), *axis, self.size(types.nnz), other)

    def _swapped(self, x: Node) -> Node:
        return self.call(aten.permute.default, x, [0, 2, 1])

    def group_product(self, node: Node) -> Node | None:
        operands: Any = node.args
        if node.target is not aten.bmm.default or not all(map(has_static_rows, operands)):
            return None
        is_column = shape_of(node)[2] == 1
        x, matrices = operands[::-1] if is_column else operands
        if len(sides := _long_dims(matrices)) != 2 or len(_long_dims(x)) != 1:
            return None
        source, is_transposed = _matrices_behind(matrices, sides)
        if not (found := self._gather_of(source)) or not self._fits(x, *found):
            return None
        table, types = found
        weights = self.view(table, [types.size, *(sides[::-1] if is_transposed else sides)])
        self._tell(_GROUPED)
        weights = self._swapped(weights) if is_transposed != is_column else weights
        return self._grouped(grouped_product.PRODUCT, x, types, weights)

    def group_outer_products(self, node: Node) -> Node | None:
        if not (found := plain_sum(node)) or found[2]:
            return None
        terms, types, _ = found
        outer = forms.unreshaped(terms)
        outer, is_transposed = _matrices_behind(outer, _long_dims(outer))
        if outer.target not in (aten.bmm.default, aten.mul.Tensor) or not all(
            map(has_static_rows, outer.args)
        ):
            return None
        if len(shape := shape_of(outer)) != 3 or 1 in shape[1:] or not self._fits(terms, node, types):
            return None
        by_shape: Any = {shape_of(x): x for x in outer.args}
        column, row = by_shape.get((*shape[:2], 1)), by_shape.get((shape[0], 1, shape[2]))
        if not (column and row and value_of(column).dtype == value_of(row).dtype == value_of(node).dtype):
            return None
        x, y = (row, column) if is_transposed else (column, row)
        return self._grouped(grouped_product.OUTER, x, types, self._matrix(y))


def group_products(graph: Graph) -> None:
    has_batches = graph.find_nodes(op="call_function", target=aten.bmm.default)
    if has_batches and _Grouper(graph).sweep(_Grouper.group_product):
        _Grouper(graph).sweep(_Grouper.group_outer_products)
