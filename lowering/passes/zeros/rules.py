"""How a scattered tensor passes through views, pointwise work and sums; see Note [Scattered tensors]."""

import math
import operator
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch.fx import Node

from sparse_dispatch.lowering.passes.edges.forms import is_tensor, shape_of, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST, operation_of
from sparse_dispatch.lowering.passes.zeros.labels import (
    Dims,
    Label,
    Labelled,
    count,
    entries_of,
    free_in,
    fresh,
    hidden_in,
    indexed_in,
    joined,
    labels_in,
    one_each,
    paired,
    renamed,
    renaming_to,
    within,
    without,
)
from sparse_dispatch.lowering.passes.zeros.scattered import Scattered, merged
from sparse_dispatch.lowering.passes.zeros.sources import GATHERS, gathered_by, number_in
from sparse_dispatch.lowering.passes.zeros.tensors import Tensors, with_operands
from sparse_dispatch.lowering.passes.zeros.views import after_view, broadcast_to, operand, viewed_by
from sparse_dispatch.lowering.torch_internals import outside_every_mode

aten = torch.ops.aten

Known = Mapping[Node, Scattered]

SUMS = (aten.sum.dim_IntList, aten.mean.dim)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_CONJUNCTIONS = (aten.bitwise_and.Tensor, aten.logical_and.default)
_QUOTIENTS = (aten.div.Tensor, aten.div.Scalar)
_ADDITIONS = (aten.add.Tensor, aten.sub.Tensor)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
# With one operand these have their result, whatever the others hold.
ABSORBING = (*_PRODUCTS, *_CONJUNCTIONS, *_QUOTIENTS, aten.where.self)


def is_pointwise(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_known = torch.Tag.pointwise in tags or node.target in (CAST.default, torch.ops.prims.fma.default)
    is_pure = torch.Tag.nondeterministic_seeded not in tags and not node.is_impure()
    return is_known and is_pure and is_tensor(node) and not viewed_by(node)


def operands_of(node: Node) -> list[Node]:
    """Numbers and 0-D tensors are left as they are."""
    return [x for x in node.all_input_nodes if is_tensor(x) and shape_of(x)]


def reduced_dims(node: Node) -> tuple[set[int], bool]:
    """And whether they are kept."""
    x, dims, keeps = [*list[Any](node.args), None, None][:3]
    rank = len(shape_of(x))
    return {dim % rank for dim in dims or range(rank)}, bool(keeps)


def slice_of(node: Node) -> tuple[Node, int, range] | None:
    """The tensor of which the node is a part, the dimension, and the part."""
    args: Any = node.args
    if node.target is aten.slice.Tensor:
        source, dim, start, _, step = list[Any](args) + [None, 0, 0, None, 1][len(args) :]
    elif node.target is operator.getitem and args[0].target in _SPLITS:
        (source, sizes, dim), step = list[Any]([*args[0].args, 0])[:3], 1
        if args[0].all_input_nodes != [source]:
            return None
        start = sizes * args[1] if isinstance(sizes, int) else sum(sizes[: args[1]])
    else:
        return None
    whole, length = shape_of(source)[dim], shape_of(node)[dim]
    if not all(isinstance(n, int) for n in (start or 0, step, whole, length)):
        return None
    return source, dim % len(shape_of(node)), range(whole)[start::step][:length]


def is_plain(dims: Dims, dim: int) -> bool:
    """Whether no index has to do with this dimension."""
    return not within(dims[dim], joined(indexed_in(dims), entries_of(dims)))


def with_dim(dims: Dims, dim: int, node: Node) -> Dims:
    """With the node's size there."""
    return (*dims[:dim], fresh(shape_of(node))[dim], *dims[dim + 1 :])


def _result_for(node: Node, fills: Mapping[Node, Any]) -> Any:
    """Of a pointwise node whose operands hold these numbers. None for NaN, or if another one is not known."""
    numbers = {x: fills[x] if x in fills else number_in(x) for x in node.all_input_nodes}
    if None in numbers.values():
        return None

    def example(x: Node) -> Any:
        return torch.full([1] * bool(shape_of(x)), numbers[x], dtype=value_of(x).dtype, device="cpu")

    with outside_every_mode():
        args, kwargs = with_operands(node, example)
        try:
            result = node.target(*args, **kwargs).item()  # type: ignore[operator]
        except RuntimeError:  # as for an integer that is divided by zero
            return None
    return None if result != result else result


def _adds_entries(node: Node, inputs: Known) -> bool:
    """Whether it is linear in these, so that they need not be merged."""
    if any(x.fill != 0 for x in inputs.values()) or value_of(node).dtype == torch.bool:
        return False
    if node.target is CAST.default:
        was_whole = not value_of(node.all_input_nodes[0]).is_floating_point()
        return value_of(node).is_floating_point() or (was_whole and value_of(node).dtype == torch.int64)
    places = [x in inputs if isinstance(x, Node) else False for x in node.args]
    return (
        node.target in (*_ADDITIONS, aten.neg.default)
        or (node.target in _PRODUCTS and sum(places) == 1)
        or (node.target in _QUOTIENTS and places == [True, False])
        or (node.target is aten.where.self and not places[0])
    )


def _absorbed_fill(node: Node, x: Node, fill: Any) -> Any:
    """The result wherever `x` holds its fill, if the other operands make no difference there."""
    args: Any = node.args
    if node.target is aten.where.self:
        if x is args[0]:
            chosen = args[1 if fill else 2]
            return number_in(chosen) if value_of(chosen).dtype == value_of(node).dtype else None
        return fill if number_in(args[2 if x is args[1] else 1]) == fill else None
    if node.target in _ADDITIONS:
        is_first = x is args[0] or node.target is aten.add.Tensor
        return fill if fill == -math.inf and is_first and not node.kwargs else None
    is_numerator = node.target in _QUOTIENTS and x is args[0] and x is not args[1]
    return 0 if fill == 0 and (is_numerator or node.target in (*_PRODUCTS, *_CONJUNCTIONS)) else None


def _paired_labels(ours: Dims, theirs: Dims) -> list[tuple[Label, Label]] | None:
    found = [paired(*dims) for dims in zip(ours, theirs, strict=True)]
    return None if None in found else [pair for pairs in found for pair in pairs or ()]


class Rules:
    def __init__(self, build: Tensors, known: Known, partial: Set[Node]) -> None:
        """`partial` holds the nodes for which a product would do less if less of them were read."""
        self.build, self.known, self.partial = build, known, partial

    def at(self, node: Node, dims: Dims) -> Labelled:
        if (number := number_in(node)) is not None:
            return self.build.constant(number, value_of(node).dtype)
        return self.build.read(operand(node, dims))

    def _on_one_pattern(self, inputs: Known) -> dict[Node, Scattered] | None:
        dims, alike = next(iter(inputs.values())).dims, {}
        for node, x in inputs.items():
            if (renaming := renaming_to(dims, x.dims)) is None:
                return None
            alike[node] = x._replace(dims=dims, values=renamed(x.values, renaming))
        return alike

    def _on_entries(self, node: Node, inputs: Known, fill: Any) -> Scattered | None:
        """The inputs have the same dims. Every other operand is read there."""
        is_linear = fill == 0 and _adds_entries(node, inputs)
        ready: Any = {n: x if is_linear else merged(self.build, x) for n, x in inputs.items()}
        if None in ready.values():
            return None
        first, others = next(iter(ready.values())), [x for x in operands_of(node) if x not in inputs]
        operands = {n: x.values for n, x in ready.items()} | {x: self.at(x, first.dims) for x in others}
        merged_by = first.merged_by if all(x.merged_by is first.merged_by for x in ready.values()) else None
        spares_work = any(x in self.partial for x in others)
        return Scattered(first.dims, self.build.repeated(node, operands), fill, merged_by, spares_work)

    def _crossed(self, node: Node, a: Scattered, b: Scattered) -> Scattered | None:
        """The product of two whose indices lie in different dimensions, as a token's expert and slot do."""
        if (pairs := _paired_labels(a.dims, b.dims)) is None:
            return None
        busy, to_a, to_b = joined(entries_of(a.dims), entries_of(b.dims)), {}, {}
        for ours, theirs in pairs:
            if (ours.index and theirs.index) or (
                within((ours, theirs), busy) and (ours.index or theirs.index)
            ):
                return None
            to_a[theirs] = ours
        if (hidden_in(a.dims) and hidden_in(b.dims)) or any(n.parts for pair in pairs for n in pair):
            return None
        to_a |= {label: Label(label.size) for label in hidden_in(b.dims)}
        for ours, theirs in pairs:
            if theirs.index:
                index = renamed(theirs.index, to_a)
                to_b[ours] = to_a[theirs] = Label(theirs.size, index, theirs.divisor, theirs.whole)
        values = self.build.read(renamed(a.values, to_b)), self.build.read(renamed(b.values, to_a))
        return Scattered(
            renamed(Labelled(node, a.dims), to_b).dims, self.build.pointwise(node.target, *values)
        )

    def _concatenated(self, node: Node, a: Scattered, b: Scattered) -> Scattered | None:
        """The sum of two whose indices lie in the same dimensions, as a token's two experts do."""
        build, theirs = self.build, []
        for dims in zip(a.dims, b.dims, strict=True):
            if (pairs := paired(*dims)) is None or any(bool(x.index) != bool(y.index) for x, y in pairs):
                return None
            theirs += [y for _, y in pairs]
        ours, hidden = labels_in(a.dims), [hidden_in(x.dims) for x in (a, b)]
        if [label.size for label in ours] != [label.size for label in labels_in(b.dims)]:
            return None
        to_a, both = dict(zip(theirs, ours, strict=True)), Label(sum(map(count, hidden)))

        def side_by_side(x: Labelled, y: Labelled) -> Labelled:
            parts = x, renamed(y, to_a)
            shared = one_each(within(ours, joined(*(labels_in(part.dims) for part in parts))))
            nodes = [build.arranged(part, [*shared, own]) for part, own in zip(parts, hidden, strict=True)]
            return Labelled(build.call(aten.cat.default, nodes, len(shared)), (*shared, (both,)))

        indexed = {
            x: Label(x.size, side_by_side(build.coordinate(x), build.coordinate(y)))
            for y, x in to_a.items()
            if x.index
        }
        values = side_by_side(*(build.converted(x.values, value_of(node).dtype) for x in (a, b)))
        return Scattered(renamed(Labelled(node, a.dims), indexed).dims, values)

    def _pointwise(self, node: Node) -> Scattered | None:
        found = {x: self.known[x] for x in operands_of(node) if x in self.known}
        inputs = {n: x._replace(dims=broadcast_to(x.dims, node)) for n, x in found.items()}
        fill = _result_for(node, {n: x.fill for n, x in inputs.items()})
        if fill is not None and (alike := self._on_one_pattern(inputs)):
            return self._on_entries(node, alike, fill)
        has_two = len(inputs) == len(node.args) == 2 and all(x.fill == 0 for x in inputs.values())
        if has_two and value_of(node).dtype != torch.bool and not node.kwargs:
            if node.target is aten.add.Tensor:
                return self._concatenated(node, *inputs.values())
            if node.target is aten.mul.Tensor and (crossed := self._crossed(node, *inputs.values())):
                return crossed
        for n, x in sorted(inputs.items(), key=lambda item: self.build.hint(count(free_in(item[1].dims)))):
            if (fill := _absorbed_fill(node, n, x.fill)) is not None:
                return self._on_entries(node, {n: x}, fill)
        return None

    def _sum(self, node: Node, x: Scattered) -> Scattered | None:
        """Its result has no indexed label if all of them were summed over."""
        if x.fill != 0:
            return None
        summed, keeps = reduced_dims(node)
        dims = tuple(
            () if at in summed else dim for at, dim in enumerate(x.dims) if keeps or at not in summed
        )
        values = self.build.converted(x.values, value_of(node).dtype)
        values = self.build.reduced(values, without(free_in(x.dims), free_in(dims)))
        if node.target is aten.mean.dim:
            terms = self.build.size(count(labels_in(x.dims[at] for at in summed)))
            values = self.build.pointwise(aten.div.Tensor, values, terms)
        return Scattered(dims, self.build.converted(values, value_of(node).dtype))

    def _cat(self, node: Node) -> Scattered | None:
        parts, dim = list[Any]([*node.args, 0])[:2]
        if not all(x in self.known and value_of(x).dtype == value_of(node).dtype for x in parts):
            return None
        inputs, dim = {x: self.known[x] for x in parts}, dim % len(shape_of(node))
        if not all(x.fill == 0 and is_plain(x.dims, dim) for x in inputs.values()):
            return None
        rest = {n: x._replace(dims=(*x.dims[:dim], (), *x.dims[dim + 1 :])) for n, x in inputs.items()}
        if not (alike := self._on_one_pattern(rest)):
            return None
        dims = with_dim(alike[parts[0]].dims, dim, node)
        shared = one_each(without(free_in(dims), dims[dim]))
        nodes = [self.build.arranged(alike[x].values, [*shared, inputs[x].dims[dim]]) for x in parts]
        values = self.build.call(aten.cat.default, nodes, len(shared))
        return Scattered(dims, Labelled(values, (*shared, dims[dim])))

    def _padded(self, node: Node) -> Scattered | None:
        """The derivative of a slice."""
        zeros, source, dim, *part = list[Any]([*node.args, 0][: max(len(node.args), 3)])
        x, dim = self.known.get(source), dim % len(shape_of(node))
        if not x or x.fill != 0 or number_in(zeros) != 0 or not is_plain(x.dims, dim) or node.kwargs:
            return None
        dims, dtype = with_dim(x.dims, dim, node), value_of(node).dtype
        groups = (*one_each(without(free_in(dims), dims[dim])), dims[dim])
        values = self.build.arranged(self.build.converted(x.values, dtype), [*groups[:-1], x.dims[dim]])
        zeros = self.build.full([*map(count, groups)], 0, dtype)
        return Scattered(
            dims, Labelled(self.build.call(node.target, zeros, values, len(groups) - 1, *part), groups)
        )

    def _selected(self, node: Node) -> Scattered | None:
        """Some of its rows, as in eye(n)[ids]."""
        x = self.known.get(node.all_input_nodes[0])
        if not x or x.fill != 0 or not (found := gathered_by(self.build, node)):
            return None
        pairs = _paired_labels(found[0], x.dims)
        if pairs is None or any(
            own.index and (new.index or new in entries_of(found[0])) for new, own in pairs
        ):
            return None
        to_new = {own: new for new, own in pairs if not own.index}
        indexed = {
            new: Label(own.size, self.build.read(renamed(own.index, to_new)), own.divisor, own.whole)
            for new, own in pairs
            if own.index
        }
        dims = renamed(Labelled(node, found[1]), indexed).dims
        return Scattered(dims, self.build.read(renamed(x.values, to_new)))

    def result_of(self, node: Node) -> Scattered | None:
        if (part := slice_of(node)) and (x := self.known.get(part[0])) and is_plain(x.dims, dim := part[1]):
            dims = with_dim(x.dims, dim, node)
            return x._replace(
                dims=dims, values=self.build.sliced(x.values, x.dims, x.dims[dim], dims[dim], part[2])
            )
        if not (inputs := [self.known[x] for x in operands_of(node) if x in self.known]):
            return None
        if viewed_by(node):
            return (after := after_view(inputs[0].dims, node)) and inputs[0]._replace(dims=after)  # type: ignore[return-value]
        if node.target in GATHERS:
            return self._selected(node)
        if node.target is aten.slice_scatter.default:
            return self._padded(node)
        if node.target in SUMS:
            return self._sum(node, inputs[0])
        if operation_of(node) is aten.cat:
            return self._cat(node)
        return self._pointwise(node) if is_pointwise(node) else None
