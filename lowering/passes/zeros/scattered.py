"""A tensor that is one number everywhere but at a few positions, whose count its shape decides.

Note [Scattered tensors]
`values` lies at the positions that `dims` names; see Note [Labels]. `zeros.scatter(1, ids, v)` has the dims
[t, ids[t, k]] and the values v[t, k], where k is a *hidden* label. Entries that share a position add up,
which linear operations need not know. For the others the entries are *merged*: the last at each position
holds the sum, and the rest hold `fill`. A `fill` other than zero needs merged entries.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.passes.edges.forms import shape_of
from sparse_dispatch.lowering.passes.zeros.labels import (
    Dims,
    Label,
    Labelled,
    count,
    entries_of,
    free_in,
    hidden_in,
    indexed_in,
    joined,
    labels_in,
    one_each,
    within,
    without,
)
from sparse_dispatch.lowering.passes.zeros.tensors import Tensors, dtype_of
from sparse_dispatch.lowering.primitives import segment_reduce

aten = torch.ops.aten

# The place of the dimension among the arguments of those whose indices differ along it.
_ORDERINGS: dict[Any, int] = {aten.topk.default: 2, aten.sort.default: 1, aten.sort.stable: 1}


class Scattered(NamedTuple):
    dims: Dims
    values: Labelled
    fill: Any = 0
    merged_by: Node | None = None  # the result of `last_entries`
    spares_work: bool = False  # whether its dense form would need a product that this one does not


def ordered_dim(ids: Node) -> int | None:
    """The dimension along which these are the indices of a top-k or a sort."""
    source: Any = ids.args[0] if ids.args[1:] == (1,) else None
    if (place := _ORDERINGS.get(getattr(source, "target", None))) is None or not shape_of(ids):
        return None
    dim: int = source.args[place] if len(source.args) > place else source.kwargs.get("dim", -1)
    return dim % len(shape_of(ids))


def may_repeat(dims: Dims) -> bool:
    """Whether two entries may share a position."""
    hidden, labels = hidden_in(dims), indexed_in(dims)
    for index in (label.index for label in labels):
        if index and (dim := ordered_dim(index.node)) is not None:
            digits = [label for label in labels if label.index is index]
            if count(digits) == digits[0].whole and not without(hidden, index.dims[dim]):
                return False
    return bool(hidden)


def _places(dims: Dims) -> list[Label]:
    """The labels that tell the position of an entry."""
    return within(labels_in(dims), joined(indexed_in(dims), entries_of(dims)))


def last_entries(build: Tensors, dims: Dims) -> Node:
    """For each entry, the number of the last one at its position."""
    entries, places = entries_of(dims), _places(dims)
    ids, numbers = build.ids(places, entries), build.ids(entries, entries)
    last = build.call(
        aten.scatter_reduce.two, build.full([count(places)], 0, torch.int64), 0, ids, numbers, "amax"
    )
    return build.call(aten.index.Tensor, last, [ids])


def _summed_rows(build: Tensors, x: Scattered, ids: Node, rows: list[Label]) -> Labelled:
    entries, dtype = entries_of(x.dims), dtype_of(x.values)
    width = within(without(free_in(x.dims), entries), labels_in(x.values.dims))
    terms = build.arranged(x.values, [entries, width])
    if dtype in FLOATS and width:
        sums = build.call(
            segment_reduce.OPERATOR, ids, None, "coo", None, terms, build.size(count(rows)), dtype
        )
    else:
        zeros = build.full([count(rows), count(width)], 0, dtype)
        sums = build.call(aten.index_put.default, zeros, [ids], terms, True)
    return Labelled(sums, (tuple(rows), tuple(width)))


def merged(build: Tensors, x: Scattered) -> Scattered | None:
    if not may_repeat(x.dims):
        return x._replace(merged_by=None)
    if (last := last_entries(build, x.dims)) is x.merged_by:
        return x
    if x.fill != 0:
        return None
    return x._replace(values=_summed_rows(build, x, last, entries_of(x.dims)), merged_by=last)


def overwriting(build: Tensors, dims: Dims, values: Labelled, fill: Any) -> Scattered:
    """Of the entries at one position the last one counts, as on the CPU in eager mode."""
    if not may_repeat(dims):
        return Scattered(dims, values, fill)
    entries, last = tuple(entries_of(dims)), last_entries(build, dims)
    is_last = build.pointwise(aten.eq.Tensor, Labelled(last, (entries,)), build.position(entries))
    values = build.pointwise(aten.where.self, is_last, values, build.constant(fill, dtype_of(values)))
    return Scattered(dims, values, fill, last)


def _from_last_entries(build: Tensors, x: Scattered) -> Labelled:
    if x.merged_by is None:
        return x.values
    groups = (tuple(entries_of(x.dims)), *one_each(without(free_in(x.dims), entries_of(x.dims))))
    return Labelled(build.call(aten.index.Tensor, build.arranged(x.values, groups), [x.merged_by]), groups)


def at_own_entries(build: Tensors, x: Scattered) -> Labelled | None:
    """The tensor's element at the position of each entry."""
    return (whole := merged(build, x)) and _from_last_entries(build, whole)


def densified(build: Tensors, x: Scattered) -> Labelled:
    """It keeps the labels, which now only name its dimensions."""
    entries, places = entries_of(x.dims), _places(x.dims)
    if x.fill == 0:
        return _summed_rows(build, x, build.ids(places, entries), places)
    values = _from_last_entries(build, x)
    width = without(free_in(x.dims), entries)
    filled = build.full([count(places), count(width)], x.fill, dtype_of(values))
    terms = build.arranged(values, [entries, width])
    node = build.call(aten.index_put.default, filled, [build.ids(places, entries)], terms)
    return Labelled(node, (tuple(places), tuple(width)))
