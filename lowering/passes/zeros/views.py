"""Carries labels through views, in either direction."""

from typing import Any

import torch
from torch.fx import Node

from sparse_dispatch.lowering.passes.edges.forms import is_tensor, plain, shape_of, value_of
from sparse_dispatch.lowering.passes.pointwise import operation_of
from sparse_dispatch.lowering.passes.zeros.labels import Dims, Labelled, fresh, labels_in, regrouped
from sparse_dispatch.lowering.torch_internals import hint_of

aten = torch.ops.aten

_RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
_VIEWS = (*_RESHAPES, aten.alias, aten.clone, aten.permute, aten.expand)


def shows_broadcasts(node: Node) -> bool:
    """False if a size such as n // 2 may be 1, which only a guard would tell."""
    return all(isinstance(plain(n), int) or (hint_of(n) or 0) > 1 for n in value_of(node).shape)


def viewed_by(node: Node) -> Node | None:
    source: Any = (
        node.args[0] if operation_of(node) in _VIEWS and node.target is not aten.view.dtype else None
    )
    return source if is_tensor(source) and shows_broadcasts(source) else None


def base_of(node: Node) -> Node:
    while source := viewed_by(node):
        node = source
    return node


def _order_of(permute: Node) -> list[int]:
    order: Any = permute.args[1]
    return [dim % len(order) for dim in order]


def broadcast_to(dims: Dims, node: Node) -> Dims:
    """With new labels where it is broadcast to the node's shape."""
    new = fresh(shape_of(node))
    padded = ((),) * (len(new) - len(dims)) + dims
    return tuple(own or other for own, other in zip(padded, new, strict=True))


def before_broadcast(dims: Dims, node: Node) -> Dims:
    """Those of a node that is broadcast to them."""
    shape = shape_of(node)
    return tuple(() if n == 1 else dim for n, dim in zip(shape, dims[len(dims) - len(shape) :], strict=True))


def after_view(dims: Dims, view: Node) -> Dims | None:
    if operation_of(view) is aten.permute:
        return tuple(dims[dim] for dim in _order_of(view))
    if operation_of(view) is aten.expand:
        return broadcast_to(dims, view)
    return regrouped(labels_in(dims), shape_of(view))


def behind_views(x: Labelled) -> Labelled:
    """The same elements, in the earliest tensor that holds them."""
    while source := viewed_by(x.node):
        dims: Dims | None
        if operation_of(x.node) is aten.permute:
            order = _order_of(x.node)
            dims = tuple(x.dims[order.index(dim)] for dim in range(len(order)))
        elif operation_of(x.node) is aten.expand:
            dims = before_broadcast(x.dims, source)
        elif (dims := regrouped(labels_in(x.dims), shape_of(source))) is None:
            break
        x = Labelled(source, dims)
    return x


def operand(node: Node, dims: Dims) -> Labelled:
    """Of a pointwise operation with these dimensions."""
    return behind_views(Labelled(node, before_broadcast(dims, node)))
