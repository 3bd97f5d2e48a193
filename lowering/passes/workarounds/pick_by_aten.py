"""Has ATen pick the same few elements of every sample, as a recommender's interaction does, and sum samples.

before:  y = index(x, [None, i, j]);  g = index_put(z, [None, i, j], v, True)
after:   k = index(positions, [i, j]);  y = gather(flat(x), 1, k);  g = scatter_add(flat(z), 1, k, v)

Inductor's faults, on the CPU in torch 2.13: it checks each index again for every sample and adds with
atomics, and it sums a matrix one column of vectors after another. Each takes several times as long as ATen.
Only graphs with tables are changed, so that others compile as under stock Inductor.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import is_tensor, shape_of, value_of
from sparse_dispatch.lowering.torch_internals import CALLS_ATEN, hint_of

aten = torch.ops.aten

_ON_TABLES = ("sparse_dispatch.look_up.default", "sparse_dispatch.deposit_gradients.default")
_LEAST_ELEMENTS = 1 << 15  # that pay for the calls
_PRODUCTS = (aten.mm.default, aten.addmm.default)


def _is_large(node: Any) -> bool:
    if not (is_tensor(node) and runs_cpp(x := value_of(node)) and x.dtype in (torch.float32, torch.float64)):
        return False
    return math.prod(hint_of(n) or 0 for n in x.shape) >= _LEAST_ELEMENTS


def _picks(node: Any) -> bool:
    if node.target is aten.index.Tensor:
        picked: Any = node
    elif node.target is aten.index_put.default and node.args[3:] == (True,):
        picked = node.args[2]
    else:
        return False
    source, (samples, *indices) = node.args[0], node.args[1]
    if samples is not None or not _is_large(picked) or not all(map(is_tensor, indices)):
        return False
    count, *sizes = shape_of(source)
    are_lists = all(value_of(x).dtype == torch.int64 and value_of(x).dim() == 1 for x in indices)
    return (
        len(sizes) == len(indices)
        and all(isinstance(n, int) and n for n in sizes)
        and are_lists
        and all(shape_of(picked) == (count, *shape_of(x)) for x in indices)
    )


def _by_aten(node: Node) -> Node:
    node.meta[CALLS_ATEN] = True
    return node


def _pick(build: Builder, node: Any) -> Node:
    (source, (_, *indices), *values), sizes = node.args, list(shape_of(node.args[0])[1:])
    options = {"start": 0, "step": 1, "dtype": torch.int64, "device": value_of(node).device}
    positions = build.call(torch.ops.prims.iota.default, math.prod(sizes), **options, requires_grad=False)
    places = _by_aten(
        build.call(aten.index.Tensor, build.call(aten.reshape.default, positions, sizes), indices)
    )
    places = build.call(aten.expand.default, places, [build.size(shape_of(node)[0]), -1])
    flat = build.call(aten.reshape.default, source, [-1, math.prod(sizes)])
    if not values:
        return _by_aten(build.call(aten.gather.default, flat, 1, places))
    added = _by_aten(build.call(aten.scatter_add.default, flat, 1, places, values[0]))
    return build.call(aten.reshape.default, added, [-1, *sizes])


def _sums_stored_samples(node: Node) -> bool:
    """The gradient of a bias. A product reads the same matrix, so fusing would save no store."""
    if (
        node.target is not aten.sum.dim_IntList
        or node.args[1] != [0]
        or not _is_large(matrix := node.args[0])
    ):
        return False
    return len(shape_of(matrix)) == 2 and any(user.target in _PRODUCTS for user in matrix.users)  # type: ignore[union-attr]


def pick_by_aten(graph: Graph) -> None:
    if not any(str(node.target) in _ON_TABLES for node in graph.nodes):
        return
    build = Builder(graph)
    for node in list(graph.nodes):
        if _picks(node):
            with build.before(node):
                node.replace_all_uses_with(_pick(build, node))
            graph.erase_node(node)
        elif _sums_stored_samples(node):
            _by_aten(node)
