"""Sees a tensor on the edges as a sum of blocks of columns, through the linear operations that made it."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.forms import columns_of, shape_of, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST, operation_of

aten = torch.ops.aten

_MOST_BLOCKS, _MOST_DEPTH = 16, 32
# A difference of coordinates is small beside them, and would lose its digits if taken after a product.
_LEAST_SUMMED_COLUMNS = 8


class Block(NamedTuple):
    """Columns from `start` hold number * scale * those of `source` from `offset`. Rows are flattened."""

    source: Node
    offset: int
    start: int
    width: int
    number: float = 1.0
    scale: Node | None = None  # has one number for each edge


def has_static_rows(node: Any) -> bool:
    """Whether it is a tensor of floats whose rows have a known, positive length."""
    if not forms.is_tensor(node) or value_of(node).dtype not in FLOATS or not shape_of(node):
        return False
    return all(isinstance(n, int) and n for n in shape_of(node)[1:])


def _along(source: Node, dim: int, first: int, count: int) -> Iterator[tuple[int, int, int]]:
    """Where `count` positions from `first` of this dimension lie in a flat row: in it, in them, how many."""
    shape = shape_of(source)
    inner = math.prod(shape[dim + 1 :])
    for outer in range(min(math.prod(shape[1:dim]), _MOST_BLOCKS + 1)):
        yield (outer * shape[dim] + first) * inner, outer * count * inner, count * inner


def selected_by(node: Node) -> list[Block] | None:
    """Of a slice, a selection or a chunk, within each row."""
    operation, arguments = operation_of(node), node.args
    if node.target is operator.getitem and operation_of(arguments[0]) in (aten.split, aten.split_with_sizes):  # type: ignore[arg-type]
        split: Any = arguments[0]
        source, dim = split.args[0], (*split.args, 0)[2]
        first = sum(x.size(dim) for x in split.meta["val"][: arguments[1]])
    elif node.target in (aten.slice.Tensor, aten.select.int) and arguments[4:] in ((), (1,)):
        source, dim, first = (*arguments, 0, 0)[:3]
    else:
        return None
    if not has_static_rows(source) or not isinstance(first := first or 0, int):
        return None
    shape = shape_of(source)
    if not (dim := dim % len(shape)):
        return None
    count = 1 if operation is aten.select else shape_of(node)[dim]
    first = max(first + shape[dim], 0) if first < 0 else first
    return [Block(source, *place) for place in _along(source, dim, first, count)]


def _joined_by(node: Node) -> list[Block] | None:
    parts: Any = node.args[0]
    dim: int = (*node.args, 0)[1] % len(shape_of(node))  # type: ignore[operator, assignment]
    if not dim or not all(has_static_rows(x) and len(shape_of(x)) == len(shape_of(node)) for x in parts):
        return None
    blocks, first = [], 0
    for part in parts:
        places = _along(node, dim, first, shape_of(part)[dim])
        blocks += [Block(part, offset, start, width) for start, offset, width in places]
        first += shape_of(part)[dim]
    return blocks


def one_step(node: Node, precision: torch.dtype) -> list[Block] | None:
    """Over its own arguments. No rounding to less than `precision` is passed over."""
    if not has_static_rows(node):
        return None
    operation, shape = operation_of(node), shape_of(node)
    arguments: Any = node.args
    whole = functools.partial(Block, offset=0, start=0, width=columns_of(node))

    def is_alike(x: Any) -> bool:
        return has_static_rows(x) and shape_of(x) == shape

    if torch.finfo(value_of(node).dtype).eps > torch.finfo(precision).eps and operation is CAST:
        return None
    if source := forms.reshaped_from(node):
        return [whole(source)] if has_static_rows(source) else None
    if operation is aten.cat:
        return _joined_by(node)
    if operation is aten.select_scatter and columns_of(arguments[1]) == columns_of(node):
        return [whole(arguments[1])] if arguments[2] % len(shape) else None
    if operation in (CAST, aten.neg) and is_alike(arguments[0]):
        return [whole(arguments[0], number=1.0 if operation is CAST else -1.0)]
    if operation in (aten.add, aten.sub) and all(map(is_alike, arguments)) and not node.kwargs:
        both = [whole(arguments[0]), whole(arguments[1], number=1.0 if operation is aten.add else -1.0)]
        return both if columns_of(node) >= _LEAST_SUMMED_COLUMNS else None
    for x, factor in (arguments, arguments[::-1]) if operation is aten.mul else ():
        if is_alike(x) and isinstance(factor, int | float):
            return [whole(x, number=float(factor))]
        if is_alike(x) and has_static_rows(factor) and shape_of(factor) == (shape[0], *[1] * len(shape[1:])):
            return [whole(x, scale=factor)]
    return selected_by(node)


def blocks_of(
    node: Node,
    precision: torch.dtype,
    is_wanted: Callable[[Block], bool],
    splits_sum: Callable[[Iterator[bool]], bool],
) -> list[Block]:
    """`splits_sum` is `all` or `any`: how many of its blocks must be wanted for a sum to be taken apart."""

    @functools.cache
    def within(node: Node, offset: int, width: int, depth: int) -> Sequence[Block]:
        itself = [Block(node, offset, 0, width)]
        step = one_step(node, precision) if depth < _MOST_DEPTH else None
        if step is None or len(step) > _MOST_BLOCKS:
            return itself
        found = []
        for part in step:
            first, last = max(part.start, offset), min(part.start + part.width, offset + width)
            if first < last:
                for inner in within(part.source, part.offset + first - part.start, last - first, depth + 1):
                    if part.scale and inner.scale:
                        return itself
                    start, scale = inner.start + first - offset, part.scale or inner.scale
                    found.append(inner._replace(start=start, number=part.number * inner.number, scale=scale))
        computes = operation_of(node) in (aten.add, aten.sub, aten.mul, aten.neg, CAST)
        is_kept = len(found) > _MOST_BLOCKS or (computes and not splits_sum(map(is_wanted, found)))
        return itself if is_kept else found

    return list(within(node, 0, columns_of(node), 0))
