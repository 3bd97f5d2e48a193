"""Computing with labelled tensors; see Note [Labels]."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sparse_dispatch.lowering.passes.edges.forms import plain, shape_of, value_of
from sparse_dispatch.lowering.passes.zeros.draft import Draft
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
    one_each,
    parts_of,
    within,
    without,
)
from sparse_dispatch.lowering.passes.zeros.views import behind_views

aten = torch.ops.aten

Groups = Sequence[Sequence[Label]]


def dtype_of(x: Labelled) -> torch.dtype:
    return value_of(x.node).dtype


def with_operands(node: Node, replacement: Callable[[Node], Any]) -> Any:
    return map_arg((node.args, node.kwargs), replacement)


class Tensors(Draft):
    """A *read* stands for a tensor at indexed labels, until it is known how best to get those elements."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.reads: dict[Node, tuple[Labelled, Labelled]] = {}  # what each reads, and itself with its labels

    def read(self, x: Labelled) -> Labelled:
        """With free labels only."""
        x = behind_views(x)
        if not indexed_in(x.dims):
            return x
        labels, indices = free_in(x.dims), [label.index.node for label in labels_in(x.dims) if label.index]
        node = self.stand_in([label.size for label in labels] or [1], dtype_of(x), x.node, indices)
        self.reads[node] = x, Labelled(node, one_each(labels) or ((),))
        return self.reads[node][1]

    def _viewed(self, x: Node, labels: Groups) -> Node:
        shape = tuple(map(count, labels))
        return x if shape == shape_of(x) else self.call(aten.view.default, x, [*map(self.size, shape)])

    def permuted(self, x: Node, order: list[int]) -> Node:
        return x if order == sorted(order) else self.call(aten.permute.default, x, order)

    def _in_order(self, x: Labelled, labels: Sequence[Label]) -> Node:
        """With a dimension for each of the labels, of size 1 if it lacks that one."""
        own = labels_in(x.dims)
        assert not without(own, labels)
        node = self.permuted(self._viewed(x.node, one_each(own)), [*map(own.index, within(labels, own))])
        return self._viewed(node, [[label] * (label in own) for label in labels])

    def broadcastable(self, x: Labelled, labels: Sequence[Label]) -> Node:
        """Never 0-D, which would count for less when dtypes are promoted."""
        return self._in_order(x, parts_of(labels)) if labels else self._viewed(x.node, [[]])

    def arranged(self, x: Labelled, groups: Groups) -> Node:
        """With one dimension for each group."""
        groups, labels = [parts_of(group) for group in groups], labels_in(groups)
        if groups == [parts_of(dim) for dim in x.dims]:
            return x.node
        node = self._in_order(x, labels)
        if without(labels, labels_in(x.dims)):
            node = self.call(aten.expand.default, node, [self.size(label.size) for label in labels])
        strides = dict(zip(labels, map(plain, value_of(node).stride()), strict=True))
        if any(strides[a] != strides[b] * b.size for group in groups for a, b in itertools.pairwise(group)):
            node = self.contiguous(node)
        return self._viewed(node, groups)

    def laid_out_as(self, node: Node, x: Labelled, groups: Groups) -> Node:
        """A copy with the node's strides, on which its views rely. Inductor drops one that is needless."""
        strides = [self.hint(plain(stride)) for stride in value_of(node).stride()]
        order = sorted(range(len(groups)), key=lambda dim: -strides[dim])
        copy = self.contiguous(
            self.cast(self.arranged(x, [groups[dim] for dim in order]), value_of(node).dtype)
        )
        return self.permuted(copy, [order.index(dim) for dim in range(len(order))])

    def constant(self, number: Any, dtype: torch.dtype) -> Labelled:
        return Labelled(self.full([1], number, dtype), ((),))

    def converted(self, x: Labelled, dtype: torch.dtype) -> Labelled:
        return Labelled(self.cast(x.node, dtype), x.dims)

    def pointwise(self, target: Any, *args: Any, **kwargs: Any) -> Labelled:
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Labelled)]
        labels = joined(*sorted((labels_in(x.dims) for x in operands), key=len, reverse=True))

        def argument(x: Any) -> Any:
            return self.broadcastable(x, labels) if isinstance(x, Labelled) else x

        node = self.call(target, *map(argument, args), **{name: argument(x) for name, x in kwargs.items()})
        return Labelled(node, one_each(labels) or ((),))

    def repeated(self, node: Node, operands: Mapping[Node, Labelled]) -> Labelled:
        """A pointwise node, on other operands."""
        args, kwargs = with_operands(node, lambda x: operands.get(x, x))
        return self.pointwise(node.target, *args, **kwargs)

    def reduced(self, x: Labelled, labels: Iterable[Label], target: Any = aten.sum.dim_IntList) -> Labelled:
        if not (labels := parts_of(labels)):
            return x
        every = joined(labels_in(x.dims), labels)
        node = self.call(target, self.arranged(x, one_each(every)), [*map(every.index, labels)])
        return Labelled(node, one_each(without(every, labels)))

    def coordinate(self, label: Label) -> Labelled:
        if not label.index:
            options = {"dtype": torch.int64, "device": self._example.device, "requires_grad": False}
            iota = self.call(torch.ops.prims.iota.default, self.size(label.size), start=0, step=1, **options)
            return Labelled(iota, ((label,),))
        ids = self.converted(label.index, torch.int64)
        if label.divisor != 1:
            ids = self.pointwise(aten.div.Tensor_mode, ids, self.size(label.divisor), rounding_mode="floor")
        if label.divisor * label.size != label.whole:
            ids = self.pointwise(aten.remainder.Scalar, ids, self.size(label.size))
        return ids

    def position(self, labels: Iterable[Label]) -> Labelled:
        """In the dimension that they make together."""
        ids = None
        for label in parts_of(labels):
            own = self.coordinate(label)
            scaled = ids and self.pointwise(aten.mul.Tensor, ids, self.size(label.size))
            ids = self.pointwise(aten.add.Tensor, scaled, own) if scaled else own
        return ids or self.constant(0, torch.int64)

    def ids(self, labels: Iterable[Label], entries: Sequence[Label]) -> Node:
        """That position, for each entry."""
        return self.contiguous(self.arranged(self.position(labels), [entries]))

    def gathered(self, x: Labelled) -> Labelled:
        """What a read comes to if the whole tensor is there."""
        entries, own = entries_of(x.dims), labels_in(x.dims)
        chosen = joined(indexed_in(x.dims), within(own, entries))
        ids = [self.broadcastable(self.coordinate(label), entries) for label in chosen]
        node = self.call(aten.index.Tensor, self._in_order(x, joined(chosen, own)), ids)
        return Labelled(node, (*(one_each(entries) or ((),)), *one_each(without(own, chosen))))

    def answer(self, read: Node, x: Labelled) -> None:
        self.replace(read, self.contiguous(self.arranged(x, self.reads[read][1].dims)))

    def sliced(
        self, x: Labelled, dims: Dims, old: Sequence[Label], new: Sequence[Label], part: range
    ) -> Labelled:
        """`new` labels that part of the dimension `old`. `x` holds the elements at `dims`."""
        groups = (*one_each(without(free_in(dims), old)), tuple(old))
        node = self.call(aten.slice.Tensor, self.arranged(x, groups), -1, part.start, part.stop, part.step)
        return Labelled(node, (*groups[:-1], tuple(new)))
