"""How dense code makes a scattered tensor, and how it reads a few elements of a dense one."""

import math
from typing import Any

import torch
from torch.fx import Node

from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.passes.edges.forms import Size, is_tensor, shape_of, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST, operation_of
from sparse_dispatch.lowering.passes.zeros.labels import Dims, Label, Labelled, fresh, labels_in, within
from sparse_dispatch.lowering.passes.zeros.scattered import Scattered, ordered_dim, overwriting
from sparse_dispatch.lowering.passes.zeros.tensors import Tensors, dtype_of
from sparse_dispatch.lowering.passes.zeros.views import base_of, behind_views, operand
from sparse_dispatch.lowering.primitives.bags import checked_ids

aten = torch.ops.aten

_COMPARISONS = (aten.eq.Tensor, aten.ne.Tensor)
_SCATTERS = (aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
GATHERS = (aten.gather.default, aten.index.Tensor)
SOURCES = (*_COMPARISONS, *_SCATTERS, aten.index_put.default)
_INTEGERS = (*INDICES, torch.int16, torch.uint8, torch.uint16, torch.uint32)  # `eye` counts in the narrowest
_EXTREMES = (aten.max.dim, aten.min.dim)


def number_in(node: Node) -> Any:
    """The one that it holds everywhere, or None."""
    base = base_of(node)
    if base.target is CAST.default and (number := number_in(base.all_input_nodes[0])) in (0, 1):
        return number
    is_constant = base.target in (aten.full.default, aten.scalar_tensor.default)
    return base.args[-1] if is_constant and isinstance(base.args[-1], bool | int | float) else None


def _counted_labels(x: Labelled) -> list[Label]:
    """The labels of an arange from 0. Other tensors have none."""
    node = x.node
    while (node.target, node.args[1:], node.kwargs) in (
        (aten.mul.Tensor, (1,), {}),
        (aten.add.Tensor, (0,), {}),
        (CAST.default, (torch.int64,), {}),
    ):
        node = node.all_input_nodes[0]
    counts = node.target is torch.ops.prims.iota.default and (node.kwargs["start"], node.kwargs["step"]) == (
        0,
        1,
    )
    dtypes = dtype_of(x), value_of(node).dtype
    return labels_in(x.dims) if counts and all(dtype in _INTEGERS for dtype in dtypes) else []


def _is_in_range(ids: Node, size: Size) -> bool:
    """As the indices of the greatest elements are."""
    source: Any = ids.args[0] if ids.args else None
    if (dim := ordered_dim(ids)) is not None:
        return bool(shape_of(source.args[0])[dim] == size)
    is_extreme = getattr(source, "target", None) in _EXTREMES and ids.args[1:] == (1,)
    call: Any = source if is_extreme else ids if operation_of(ids) in (aten.argmax, aten.argmin) else None
    if not call or len(call.args) < 2 or call.args[1] is None or not shape_of(call.args[0]):
        return False
    return bool(shape_of(call.args[0])[call.args[1]] == size)


def _chosen(build: Tensors, ids: Labelled, size: Size, name: str, wraps: bool = False) -> Label:
    """An id out of range is still an error."""
    if not _is_in_range(ids.node, size):
        flat = build.cast(build.view(ids.node, [math.prod(shape_of(ids.node))]), torch.int64)
        if wraps:
            from_end = build.call(aten.add.Tensor, flat, build.size(size))
            flat = build.call(aten.where.self, build.call(aten.lt.Scalar, flat, 0), from_end, flat)
        ids = Labelled(build.call(checked_ids, flat, build.size(size), name), (tuple(labels_in(ids.dims)),))
    return Label(size, ids)


def _along_one_dim(build: Tensors, node: Node) -> tuple[Dims, Dims] | None:
    """For a gather or a scatter: the dimensions of the long tensor, and those of the ids."""
    long, dim, ids = list[Any](node.args)[:3]
    shape, short = shape_of(long), fresh(shape_of(ids))
    if not shape or len(shape) != len(short) or shape[dim := dim % len(shape)] == 1:
        return None
    if any(a != b for at, (a, b) in enumerate(zip(shape, shape_of(ids), strict=True)) if at != dim):
        return None
    chosen = _chosen(build, behind_views(Labelled(ids, short)), shape[dim], operation_of(node).__name__)
    return (*short[:dim], (chosen,), *short[dim + 1 :]), short


def _along_listed_dims(build: Tensors, node: Node) -> tuple[Dims, Dims] | None:
    """For x[ids, ...]: the dimensions of x, and those of the elements."""
    x, listed = list[Any](node.args)[:2]
    given = {dim: ids for dim, ids in enumerate(listed) if ids is not None}
    if any(value_of(ids).dtype not in INDICES or shape_of(x)[dim] == 1 for dim, ids in given.items()):
        return None
    shapes, dims = [shape_of(ids)[::-1] for ids in given.values()], list(fresh(shape_of(x)))
    sizes = [[shape[at] for shape in shapes if shape[at:]] for at in range(max(map(len, shapes)))]
    shared = fresh([next((n for n in found if n != 1), 1) for found in sizes[::-1]])
    for dim, ids in given.items():
        index = operand(ids, shared)
        counted = _counted_labels(index)
        if counted and shape_of(index.node) == (shape_of(x)[dim],) and not within(counted, labels_in(dims)):
            dims[dim] = tuple(counted)
        else:
            dims[dim] = (_chosen(build, index, shape_of(x)[dim], "index", wraps=True),)
    others = tuple(own for dim, own in enumerate(dims) if dim not in given)
    first = min(given) if max(given) - min(given) < len(given) else 0
    return tuple(dims), (*others[:first], *shared, *others[first:])


def gathered_by(build: Tensors, node: Node) -> tuple[Dims, Dims] | None:
    """Where the node reads its input, and its own dimensions."""
    return (_along_one_dim if node.target is aten.gather.default else _along_listed_dims)(build, node)


def _one_hot(build: Tensors, node: Node) -> Scattered | None:
    """An id out of range matches nothing."""
    if not all(map(is_tensor, node.args)):
        return None
    dims = fresh(shape_of(node))
    a, b = (operand(x, dims) for x in list[Any](node.args))
    for classes, ids in ((b, a), (a, b)):
        counted = _counted_labels(classes)
        places = [at for at, dim in enumerate(dims) if counted and labels_in([dim]) == counted]
        if len(rows := _counted_labels(ids)) == 1:
            ids = build.coordinate(rows[0])
        is_here = value_of(ids.node).device == value_of(node).device
        if places and is_here and dtype_of(ids) in INDICES and not within(counted, labels_in(ids.dims)):
            size, fill = shape_of(node)[at := places[0]], node.target is aten.ne.Tensor
            index, values = ids, build.constant(not fill, torch.bool)
            if not _is_in_range(ids.node, size):
                clamped = build.call(aten.clamp_min.default, ids.node, 0)
                index = Labelled(build.call(aten.clamp_max.default, clamped, build.size(size - 1)), ids.dims)
                values = build.pointwise(node.target, index, ids)
            return Scattered((*dims[:at], (Label(size, index),), *dims[at + 1 :]), values, fill)
    return None


def scattered_by(build: Tensors, node: Node) -> Scattered | None:
    if node.target in _COMPARISONS:
        return _one_hot(build, node)
    args: Any = node.args
    is_listed, fill, dtype = node.target is aten.index_put.default, number_in(args[0]), value_of(node).dtype
    adds = node.target is aten.scatter_add.default or (is_listed and args[3:] == (True,))
    source = args[2 if is_listed else 3]
    if fill is None or (adds and (fill != 0 or dtype == torch.bool)) or node.kwargs:
        return None
    if not (found := (_along_listed_dims if is_listed else _along_one_dim)(build, node)):
        return None
    dims, short = found
    if not any(label.index for label in labels_in(dims)):
        return None
    if (number := number_in(source) if is_tensor(source) else source) is not None:
        if isinstance(number, Node):
            return None
        values = build.constant(number, dtype)
    elif value_of(source).device != value_of(node).device or len(shape_of(source)) > len(short):
        return None
    elif is_listed or shape_of(source) == shape_of(args[2]):
        values = build.converted(operand(source, short), dtype)
    else:
        return None
    return Scattered(dims, values) if adds else overwriting(build, dims, values, fill)
