"""Turns dense + sparse into an in-place scatter, where the graph owns the dense buffer.

before:  d = mm(...); s = scatter_add(full(0), ids, x); y = add(d, s)
between: d = mm(...); y = scatter_add(d, ids, x)
after:   d = mm(...); scatter_add_(d, ids, x)

The graph owns a buffer that it allocated and that nothing reads afterwards. A tensor that is saved for
backward is an output, and one that a derivative of a gradient needs is read later, so neither is overwritten.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from sparse_dispatch.lowering.passes.edges.forms import storages_of
from sparse_dispatch.lowering.primitives.scatter_add import IN_PLACE_OPERATOR, OPERATOR
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous, leaves

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _same_shape_and_dtype(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.dim() == b.dim() and statically_known_true(sym_eq(a.shape, b.shape))


def _replace(graph: Graph, old: Node, target: Any, args: tuple[Any, ...], value: Tensor | None) -> None:
    with graph.inserting_before(old):
        new = graph.call_function(target, args)
    new.meta = {**old.meta, "val": value}
    new.meta.pop("eager_input_vals", None)
    old.replace_all_uses_with(new)
    graph.erase_node(old)


def _is_scatter_into_zeros(node: object) -> bool:
    if not (isinstance(node, Node) and node.target is OPERATOR and len(node.users) == 1):
        return False
    dense = node.args[0]
    return isinstance(dense, Node) and dense.target is aten.full.default and bool(dense.args[1] == 0)


def _scatter_into(graph: Graph, total: Node, sparse: Node, dense: Node) -> None:
    zeros = sparse.all_input_nodes[0]
    _replace(graph, total, OPERATOR, (dense, *sparse.args[1:]), total.meta["val"])
    graph.erase_node(sparse)
    if not zeros.users:
        graph.erase_node(zeros)


def _absorb_addend(graph: Graph, add: Node) -> None:
    for sparse, dense in (add.args[::-1], add.args):
        if not (_is_scatter_into_zeros(sparse) and isinstance(dense, Node) and dense is not sparse):
            continue
        values = [node.meta["val"] for node in (add, sparse, dense)]  # type: ignore[union-attr]
        if all(isinstance(v, Tensor) and _same_shape_and_dtype(v, values[0]) for v in values):
            if not is_surely_contiguous(values[0]):
                return
            assert isinstance(sparse, Node)
            _scatter_into(graph, add, sparse, dense)
            return


def _absorb_product(graph: Graph, addmm: Node) -> None:
    """Inductor has already made addmm(s, a, b) of add(mm(a, b), s)."""
    sparse, value = addmm.all_input_nodes[0], addmm.meta["val"]
    if addmm.kwargs or not (_is_scatter_into_zeros(sparse) and sparse not in addmm.args[1:]):
        return
    if _same_shape_and_dtype(sparse.meta["val"], value):
        with graph.inserting_before(addmm), value.fake_mode:
            product = graph.call_function(aten.mm.default, addmm.args[1:])
            product.meta["val"] = torch.empty_like(value)
        _scatter_into(graph, addmm, sparse, product)


def _is_written_through(view: Node, base: Node) -> bool:
    """Whether Inductor is sure to keep `view` in the memory of `base`. It may make other views by copying."""
    kinds = [aten.permute.default]
    if base.target in _PRODUCTS:
        kinds += [aten.view.default, aten.reshape.default]
    while view is not base and view.target in kinds:
        view = view.all_input_nodes[0]
    return view is base


def _owns_dense(graph: Graph, scatter: Node) -> bool:
    dense = scatter.args[0]
    assert isinstance(dense, Node)
    storage = storages_of(dense)
    aliases = [node for node in graph.nodes if storages_of(node) & storage]
    terms = [x for x in leaves(scatter.args[1:]) if isinstance(x, Node)]
    return (
        aliases[0].op == "call_function"
        and isinstance(aliases[0].meta["val"], Tensor)
        and is_surely_contiguous(dense.meta["val"])
        and _is_written_through(dense, aliases[0])
        and not any(node in aliases for node in terms)
        and not any(user > scatter for node in aliases for user in node.users)
    )


def scatter_in_place(graph: Graph) -> None:
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if add.kwargs.get("alpha", 1) == 1:
            _absorb_addend(graph, add)
    for addmm in graph.find_nodes(op="call_function", target=aten.addmm.default):
        _absorb_product(graph, addmm)
    # Decided on the functional graph: a buffer passes along a chain of scatters, each the last to read it.
    scatters = graph.find_nodes(op="call_function", target=OPERATOR)
    for scatter in [node for node in scatters if _owns_dense(graph, node)]:
        scatter.replace_all_uses_with(scatter.args[0])
        _replace(graph, scatter, IN_PLACE_OPERATOR, scatter.args, None)
