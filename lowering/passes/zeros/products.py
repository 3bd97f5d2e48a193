"""Chooses the kernel for a product of two labelled tensors, of which an operand or the result has indices.

| An entry                       | Kernel            |
|--------------------------------|-------------------|
| scales a row, into a sum       | `segment_reduce`  |
| is the dot product of two rows | `sampled_dot`     |
| multiplies a row by a matrix   | `grouped_product` |
| adds an outer product to a sum | `grouped_outer`   |

Where the rows are the columns of a matrix, as in a linear layer, the first two are `block_linear` and
`sampled_blocks`. Where no index chooses the matrix, the last two are `bmm`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from sparse_dispatch.lowering.cost import zeros as costs
from sparse_dispatch.lowering.cost.formula import Cost
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.passes.edges.forms import plain, value_of
from sparse_dispatch.lowering.passes.zeros.labels import (
    Dims,
    Label,
    Labelled,
    count,
    entries_of,
    free_in,
    indexed_in,
    joined,
    labels_in,
    within,
    without,
)
from sparse_dispatch.lowering.passes.zeros.scattered import Scattered, densified
from sparse_dispatch.lowering.passes.zeros.tensors import Tensors, dtype_of
from sparse_dispatch.lowering.passes.zeros.views import behind_views
from sparse_dispatch.lowering.primitives import (
    block_linear,
    grouped_product,
    sampled_blocks,
    sampled_dot,
    segment_reduce,
)
from sparse_dispatch.lowering.primitives.edge_program import IDS

aten = torch.ops.aten

Late = dict[Node, Callable[[], Node]]  # stand-ins for kernels, which are added once all reads are answered


class _Operand(NamedTuple):
    source: Labelled
    elements: Labelled  # its read
    own: list[Label]  # the labels that the other operand and the indices lack


class Product:
    """The sum of x * y over `labels`, but for those that `result` keeps."""

    def __init__(
        self, build: Tensors, late: Late, x: Labelled, y: Labelled, labels: Sequence[Label], result: Dims
    ) -> None:
        self.build, self.late, self.result = build, late, result
        x, y = behind_views(x), behind_views(y)
        of_x, of_y, self.dtype = labels_in(x.dims), labels_in(y.dims), dtype_of(x)
        self.kept, listed = free_in(result), joined(*map(entries_of, (x.dims, y.dims, result)))
        shared = without(within(of_x, of_y), indexed_in(x.dims))
        self.entries = joined(listed, within(shared, self.kept))
        self.inner = without(shared, self.entries)
        self.x, self.y = (
            _Operand(z, build.read(z), without(free_in(z.dims), self.entries, self.inner)) for z in (x, y)
        )
        self.summed = without(self.entries, self.kept)
        self.targets = within(labels_in(result), joined(indexed_in(result), self.entries))
        self.is_regular = not without(labels, self.kept, self.entries, self.inner)
        self.scatters = bool(self.summed or indexed_in(result))

    def _rows_of(self, x: _Operand) -> list[Label]:
        """The labels by which an entry chooses its part of the operand."""
        return without(labels_in(x.source.dims), x.own, self.inner)

    def _n(self, *labels: Sequence[Label]) -> int:
        return self.build.hint(count(labels_in(labels)))

    def _by_role(self) -> tuple[_Operand, _Operand]:
        """The operand whose rows go with the entries, and the one that they choose from."""
        x, y = sorted((self.x, self.y), key=lambda z: (bool(z.own), -self._n(self._rows_of(z))))
        return x, y

    @property
    def is_outer(self) -> bool:
        return self.scatters and bool(self.x.own and self.y.own) and not self.inner

    def has_kernel(self) -> bool:
        weights = self._by_role()[1]
        types = self.targets if self.is_outer else self._rows_of(weights)
        is_grouped = (self.is_outer or (self.inner and weights.own)) and any(label.index for label in types)
        sides = [count(labels) for labels in (types, self.inner, self.x.own, self.y.own)]
        fits_gpu = self.dtype != torch.float64 and all(isinstance(n, int) for n in sides)
        return self.is_regular and (
            fits_gpu or not (is_grouped and runs_triton(value_of(self.x[0].node).device))
        )

    def kernels(self) -> list[Cost]:
        """What computing the dense result costs."""
        (x, y), n, itemsize = self._by_role(), self._n(self.entries), self.dtype.itemsize
        if self.is_outer:
            is_grouped = bool(indexed_in(self.result))
            sides = self._n(x.own), self._n(y.own)
            return costs.grouped(n, self._n(self.targets), *sides, itemsize, is_grouped)
        if not (self.inner and y.own):
            rows = self._n(self._rows_of(y)), self._n(self.targets)
            return costs.on_rows(n, *rows, self._n(self.inner, x.own, y.own), itemsize)
        types, is_grouped = self._n(self._rows_of(y)), bool(indexed_in(y.source.dims))
        return costs.grouped(
            n * self._n(x.own), types, self._n(self.inner), self._n(y.own), itemsize, is_grouped
        )

    def _later(self, dims: Sequence[Sequence[Label]], emit: Callable[[], Node]) -> Labelled:
        indices = [label.index.node for label in indexed_in(self.result) if label.index]
        node = self.build.stand_in([*map(count, dims)], self.dtype, self.x[1].node, self.y[1].node, indices)
        self.late[node] = emit
        return Labelled(node, tuple(map(tuple, dims)))

    def _table(self, x: _Operand, *width: Sequence[Label]) -> tuple[Node, list[Label]]:
        """And the labels of its rows. The kernel gathers them itself, if the whole operand is there."""
        source = x.elements if self.build.is_replaced(x.elements.node) else x.source
        rows = without(labels_in(source.dims), *width)
        return self.build.arranged(source, [rows, *width]), rows

    def _rows(self, x: _Operand, width: Sequence[Label]) -> tuple[Node, Node, bool]:
        """A table, each entry's row of it, and whether the elements of a row lie apart."""
        table, rows = self._table(x, width)
        lies_apart = count(width) != 1 and plain(value_of(table).stride(1)) != 1
        if lies_apart and costs.is_few(self._n(self.entries), self._n(rows)):
            table, rows = (
                self.build.contiguous(self.build.arranged(x.elements, [self.entries, width])),
                self.entries,
            )
            lies_apart = False
        return table, self.build.ids(rows, self.entries), lies_apart

    def _dots(self) -> Node:
        build = self.build
        (p, row, p_lies_apart), (q, col, q_lies_apart) = (self._rows(z, self.inner) for z in (self.x, self.y))
        if not (p_lies_apart or q_lies_apart):
            return build.call(sampled_dot.OPERATOR, row, col, "coo", p, q, self.dtype)
        p, q = build.permuted(p, [1, 0]), build.permuted(q, [1, 0])
        dots = build.call(sampled_blocks.OPERATOR, row, col, "coo", p, q, 1, 1, self.dtype)
        return build.view(dots, [count(self.entries)])

    def _weighted_sums(self, by_column: bool) -> Node:
        build, (x, y), rows = self.build, self._by_role(), self.build.size(count(self.targets))
        (table, col, lies_apart), row = self._rows(y, y.own), build.ids(self.targets, self.entries)
        if not (lies_apart or by_column):
            weights = build.arranged(x.elements, [self.entries])
            return build.call(segment_reduce.OPERATOR, row, col, "coo", weights, table, rows, self.dtype)
        weights, table = build.arranged(x.elements, [self.entries, [], []]), build.permuted(table, [1, 0])
        sums = build.call(
            block_linear.OPERATOR, row, col, "coo", weights, table, None, rows, not by_column, self.dtype
        )
        return sums if by_column else build.permuted(sums, [1, 0])

    def _plain(self, batch: Sequence[Label], inner: Sequence[Label]) -> Labelled:
        x, y = self.x.elements, self.y.elements
        left, right = (without(labels_in(z.dims), batch, inner) for z in (x, y))
        operands = self.build.arranged(x, [batch, left, inner]), self.build.arranged(y, [batch, inner, right])
        return Labelled(
            self.build.call(aten.bmm.default, *operands), (tuple(batch), tuple(left), tuple(right))
        )

    def _grouped(
        self, operator: Any, x: Node, types: Sequence[Label], rows: Sequence[Label], other: Node
    ) -> Node:
        axis = [self.build.ids(types, rows)], [IDS], [self.build.size(count(types))]
        return self.build.call(operator, x, *axis, self.build.size(count(rows)), other)

    def _shared(self) -> list[Label]:
        return within(labels_in(self.x.elements.dims), labels_in(self.y.elements.dims))

    def _terms(self) -> Labelled:
        """For each entry."""
        build, (x, y) = self.build, self._by_role()
        if not self.inner:
            return build.pointwise(aten.mul.Tensor, self.x.elements, self.y.elements)
        if not y.own:
            return self._later([self.entries], self._dots)
        if not indexed_in(y.source.dims):
            return self._plain(without(self._shared(), self.inner), self.inner)
        rows = [*self.entries, *x.own]

        def emit() -> Node:
            weights, types = self._table(y, self.inner, y.own)
            left = build.arranged(x.elements, [rows, self.inner])
            return self._grouped(grouped_product.PRODUCT, left, types, rows, weights)

        return self._later([rows, y.own], emit)

    def values(self) -> Labelled:
        """At the result's free labels."""
        return self.build.reduced(self._terms(), self.summed)

    def dense(self, values: Labelled) -> Labelled:
        """With the result's labels as the names of its dimensions."""
        build, (x, y) = self.build, self._by_role()
        if self.is_outer and not indexed_in(self.result):
            return self._plain(within(self._shared(), self.kept), self.summed)
        if self.is_outer:
            x, y = sorted((x, y), key=lambda z: labels_in(self.result).index(z.own[0]))
            left, right = (build.arranged(z.elements, [self.entries, z.own]) for z in (x, y))
            sums = self._grouped(grouped_product.OUTER, left, self.targets, self.entries, right)
            return Labelled(sums, (tuple(self.targets), tuple(x.own), tuple(y.own)))
        if self.scatters and y.own and not self.inner:
            by_column = labels_in(self.result)[-1] in self.targets
            dims = [y.own, self.targets] if by_column else [self.targets, y.own]
            return self._later(dims, lambda: self._weighted_sums(by_column))
        return densified(build, Scattered(self.result, values)) if indexed_in(self.result) else values
