"""Checks each index tensor once for a call of the graph, instead of once for each kernel.

before:  y = segment_reduce(row, col, ...); z = segment_reduce(col, row, ...)
after:   r = prepare(row); c = prepare(col); y = segment_reduce(r, c, ...); z = segment_reduce(c, r, ...)

The partitioner hands the results to backward, which so reads the indices that forward saw. On a GPU the
kernels also get what they would derive from them; see Note [Prepared patterns].
"""

import operator
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sparse_dispatch.lowering.ir.edge_program import parse
from sparse_dispatch.lowering.kernels.axis import PIECE
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.passes.edges.forms import is_backward, plain, shape_of, value_of
from sparse_dispatch.lowering.primitives import (
    block_linear,
    edge_program,
    edge_tiles,
    grouped_product,
    prepare,
    sampled_blocks,
    sampled_dot,
    segment_argmax,
    segment_reduce,
)
from sparse_dispatch.lowering.primitives.edge_program import IDS, OFFSETS
from sparse_dispatch.lowering.primitives.indices import CLAIMED_OFFSETS
from sparse_dispatch.lowering.torch_internals import storage_of, surely, uses_cuda_graphs

_BY_TYPE = (grouped_product.PRODUCT, grouped_product.OUTER)
_WITH_AXES = (edge_program.OPERATOR, edge_tiles.OPERATOR, *_BY_TYPE)


class _Use(NamedTuple):
    indices: Node
    form: str
    size: Any  # these two are numbers or nodes
    nnz: Any
    name: str


def _example(x: Any) -> Any:
    return map_arg(x, lambda node: node.meta["val"])


def call_before(user: Node, target: Any, *args: Any) -> Any:
    """A number, an input, or a new node before `user`."""
    with value_of(next(x for x in user.all_input_nodes if hasattr(x.meta["val"], "fake_mode"))).fake_mode:  # type: ignore[attr-defined]
        value = target(*_example(args))
    if isinstance(value, int):
        return value
    for given in user.graph.find_nodes(op="placeholder") if isinstance(value, torch.SymInt) else ():
        if isinstance(size := given.meta.get("val"), torch.SymInt) and plain(size) == plain(value):
            return given
    return _before(user, target, args, value)


def _before(user: Node, target: Any, args: Any, value: Any) -> Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(target, args)
    node.meta = {key: user.meta[key] for key in ("partitioner_tag", "stack_trace") if key in user.meta}
    node.meta["val"] = value
    return node


def _size(user: Node, x: Any, dim: int) -> Any:
    return call_before(user, torch.ops.aten.sym_size.int, x, dim)


def matrix_shape(node: Node) -> tuple[Any, ...]:
    """Of the entries in the first three arguments, if it has those."""
    args: Any = node.args
    if node.target in (segment_reduce.OPERATOR, segment_argmax.OPERATOR):
        return args[5], _size(node, args[4], 0)
    if node.target is sampled_dot.OPERATOR:
        return _size(node, args[3], 0), _size(node, args[4], 0)
    if node.target in block_linear.OPERATORS:
        sides = [(args[6], _size(node, args[3], 1)), (_size(node, args[4], 1), _size(node, args[3], 2))]
    elif node.target is sampled_blocks.OPERATOR:
        sides = [(_size(node, args[3], 1), args[5]), (_size(node, args[4], 1), args[6])]
    else:
        return ()
    return tuple(call_before(node, operator.floordiv, *pair) for pair in sides)


def _uses(node: Node) -> Iterator[_Use | None]:
    args: Any = node.args
    if node.target in _WITH_AXES:
        for axis in zip(*args[1:4], strict=True):
            yield _Use(*axis, args[4], "node")  # type: ignore[call-arg]
    elif shape := matrix_shape(node):
        row, col, layout = args[:3]
        nnz = (
            shape[row is not None] if None in (row, col) else _size(node, col if layout == "csr" else row, 0)
        )
        for indices, size, compressed, name in zip(
            (row, col), shape, ("csr", "csc"), ("row", "column"), strict=True
        ):
            yield indices and _Use(indices, OFFSETS if layout == compressed else IDS, size, nnz, name)


def _source(use: _Use) -> _Use:
    """Offsets of sorted ids are prepared from those ids, so that all uses share them."""
    if use.indices.target is CLAIMED_OFFSETS:
        return use._replace(indices=use.indices.all_input_nodes[0], form=prepare.SORTED_IDS)
    return use


def _contents(use: _Use) -> Hashable:
    x = value_of((use := _source(use)).indices)
    sizes = x.storage_offset(), x.stride(0), *_example((use.size, use.nnz))
    return storage_of(x), x.dtype, shape_of(use.indices)[0], use.form, *map(plain, sizes)


def _checks_as_it_reads(node: Node) -> bool:
    return (
        node.target is segment_reduce.OPERATOR
        and node.args[2] == "csr"
        and not runs_triton(value_of(node).device)
    )


def _dtype_for(*largest: Any) -> torch.dtype:
    return torch.int32 if all(surely(number < 2**31) for number in largest) else torch.int64


def _prepared(user: Node, use: _Use) -> Node:
    dtype = _dtype_for(_example(use.nnz if use.form == OFFSETS else use.size))
    may_keep = not (runs_triton(value_of(use.indices).device) and uses_cuda_graphs())
    prepared: Node = call_before(user, prepare.OPERATOR, *_source(use), dtype, may_keep)
    return prepared


def _is_grouped(node: Node) -> bool:
    """Whether its kernel takes the entries row by row."""
    if node.target is edge_program.OPERATOR:
        return not parse(node.args[0]).is_map  # type: ignore[arg-type]
    return node.target not in (sampled_dot.OPERATOR, sampled_blocks.OPERATOR, edge_tiles.OPERATOR)


def _add_derived(uses: dict[Node, list[_Use | None]]) -> None:
    """The uses are of prepared indices. Each array is computed once, before the first kernel to read it."""
    grouped = {node: found[0] for node, found in uses.items() if found[0] and _is_grouped(node)}
    scheduled = {
        use.indices
        for node, use in grouped.items()
        if node.target not in (*block_linear.OPERATORS, *_BY_TYPE)
    }

    groupings: dict[Node, list[Any]] = {}
    lists: dict[tuple[Node, Node | None], Node] = {}

    def grouping(node: Node, use: _Use) -> list[Any]:
        is_scheduled, arrays = use.indices in scheduled, []
        if is_scheduled or use.form != OFFSETS:
            dtype = _dtype_for(_example(use.size), _example(use.nnz) + PIECE)
            call = call_before(node, prepare.GROUP_IDS, *use[:4], dtype, is_scheduled)
            arrays = [_before(node, operator.getitem, (call, n), x) for n, x in enumerate(call.meta["val"])]
        return [use.indices, None] * (use.form == OFFSETS) + arrays + [None] * (not is_scheduled)

    def listed(node: Node, use: _Use | None, order: Node | None) -> Node | None:
        if use is None or (order is None and use.form != OFFSETS):
            return None
        if (key := (use.indices, order)) not in lists:
            lists[key] = call_before(node, prepare.LIST_IDS, *use[:4], _dtype_for(_example(use.size)), order)
        return lists[key]

    for node, found in uses.items():
        if (first := grouped.get(node)) is None:
            arrays = [None, None, None, listed(node, found[0], None)]
        else:
            groupings[first.indices] = groupings.get(first.indices) or grouping(node, first)
            arrays = [*groupings[first.indices], None]
        node.update_kwarg("prepared", arrays + [listed(node, use, arrays[1]) for use in found[1:]])


def prepare_indices(graph: Graph) -> None:
    uses = {node: found for node in list(graph.nodes) if (found := list(_uses(node)))}
    needed = {
        _contents(use)
        for node, found in uses.items()
        for use in filter(None, found)
        if is_backward(node) or not _checks_as_it_reads(node)
    }
    prepared: dict[Hashable, Node] = {}
    on_gpu: dict[Node, list[_Use | None]] = {}
    for node, found in uses.items():
        indices = [use and use.indices for use in found]
        for place, use in enumerate(found):
            if use and (key := _contents(use)) in needed:
                indices[place] = prepared[key] = prepared.get(key) or _prepared(node, use)
        if node.target in _WITH_AXES:
            forms = [OFFSETS if use.form == OFFSETS else IDS for use in filter(None, found)]
            node.args = (node.args[0], indices, forms, *node.args[3:])
        else:
            node.args = (*indices, *node.args[2:])
        if any(use and runs_triton(value_of(use.indices).device) for use in found):
            on_gpu[node] = [
                use and use._replace(indices=x, form=OFFSETS if use.form == OFFSETS else IDS)  # type: ignore[arg-type]
                for use, x in zip(found, indices, strict=True)
            ]
    _add_derived(on_gpu)
    if uses:
        graph.eliminate_dead_code()
