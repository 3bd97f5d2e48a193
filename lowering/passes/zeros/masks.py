"""Lets products and attention under a dense mask choose their kernel in each call, on the CPU.

before:  y = mm(x, (w * mask).T); dw = mm(g.T, x) * mask
after:   tiles = tile_mask(mask); y = masked_mm(x, (w * mask).T, tiles); dw = masked_mm(g.T, x, tiles) * mask

A mask is a boolean tensor that the model is given or computes, or a fixed factor of a parameter. Those of
dropout and of a ReLU's derivative are seldom sparse enough, and are left to Inductor.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.cost import zeros as costs
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.kernels.cpu.masked_attention import WIDEST
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.passes.edges.forms import (
    is_backward,
    is_incoming_gradient,
    is_tensor,
    plain,
    shape_of,
    value_of,
)
from sparse_dispatch.lowering.passes.pointwise import CAST
from sparse_dispatch.lowering.passes.zeros.analysis import is_product
from sparse_dispatch.lowering.passes.zeros.labels import Dims, Labelled, fresh, labels_in
from sparse_dispatch.lowering.passes.zeros.rules import is_pointwise, operands_of
from sparse_dispatch.lowering.passes.zeros.sources import number_in
from sparse_dispatch.lowering.passes.zeros.tensors import Tensors, dtype_of
from sparse_dispatch.lowering.passes.zeros.views import (
    after_view,
    base_of,
    behind_views,
    operand,
    shows_broadcasts,
    viewed_by,
)
from sparse_dispatch.lowering.primitives import masked_attention, masked_mm, tile_mask
from sparse_dispatch.lowering.torch_internals import FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD, leaves

aten = torch.ops.aten

_NEGATIONS = (aten.logical_not.default, aten.bitwise_not.default)
# These keep the zeros of their first operand.
_KEEPING = (
    CAST.default,
    aten.relu.default,
    aten.neg.default,
    aten.div.Tensor,
    aten.mul.Scalar,
    aten.div.Scalar,
)
# These give a finite number for a zero that stands in for an element which is not read.
_HARMLESS = (
    CAST.default,
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.neg.default,
    aten.relu.default,
)
_DEEPEST = 4  # operators between a mask and its product


class _Mask(NamedTuple):
    x: Labelled
    is_negated: bool


def _is_random(node: Node, depth: int = _DEEPEST) -> bool:
    is_drawn = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    passes_on = depth and (is_pointwise(node) or viewed_by(node) or node.target is operator.getitem)
    return is_drawn or bool(passes_on and any(_is_random(x, depth - 1) for x in node.all_input_nodes))


def _is_one_hot(node: Node) -> bool:
    """The analysis has decided on it already."""
    counts = any(base_of(x).target is torch.ops.prims.iota.default for x in node.all_input_nodes)
    return counts and node.target is aten.eq.Tensor


def _is_input(node: Node) -> bool:
    return node.op == "placeholder" and is_tensor(node) and not is_incoming_gradient(node)


def _has_gradient(node: Node) -> bool:
    outputs = node.graph.output_node()
    results = zip(outputs.meta.get("desc", ()), leaves(outputs.args), strict=False)
    return any(x is not None and getattr(about, "grad_of", None) == node.meta["desc"] for about, x in results)


def _multiplies_inputs(node: Node) -> bool:
    """As `torch.nn.utils.prune` does with a weight and its mask."""
    factors = node.all_input_nodes if node.target is aten.mul.Tensor else []
    return len(factors) == 2 and all(_is_input(x) and shape_of(x) == shape_of(node) for x in factors)


def _is_factor_of_parameter(node: Node) -> bool:
    factors = [x for user in node.users if _multiplies_inputs(user) for x in user.all_input_nodes]
    return value_of(node).dtype in FLOATS and any(map(_has_gradient, factors)) and not _has_gradient(node)


def _frozen_weights(x: Labelled) -> _Mask | None:
    """Without gradients nothing tells the weight from its mask, so their product is read."""
    x = behind_views(x)
    is_whole = len(labels_in(x.dims)) == 2 and dtype_of(x) in FLOATS
    is_frozen = _multiplies_inputs(x.node) and not any(map(_has_gradient, x.node.all_input_nodes))
    return _Mask(x, False) if is_whole and is_frozen else None


def _as_mask(node: Node, dims: Dims, is_negated: bool = False) -> _Mask | None:
    """Of a pointwise operation with these dimensions. It must not be broadcast."""
    x = operand(node, dims)
    while (
        x.node.target in (CAST.default, *_NEGATIONS)
        and value_of(source := x.node.all_input_nodes[0]).dtype == torch.bool
    ):
        is_negated ^= x.node.target in _NEGATIONS
        x = behind_views(Labelled(source, x.dims))
    is_boolean = dtype_of(x) == torch.bool and not is_backward(x.node) and not _is_random(x.node)
    is_boolean = is_boolean and not _is_one_hot(x.node)
    is_whole = len(labels_in(x.dims)) == len(labels_in(dims)) and shows_broadcasts(node)
    return _Mask(x, is_negated) if is_whole and (is_boolean or _is_factor_of_parameter(x.node)) else None


def _masks_of_zeros(x: Labelled, depth: int = _DEEPEST) -> Iterator[_Mask | None]:
    """Each is set wherever `x` is not zero."""
    node, dims = behind_views(x)
    args: Any = node.args
    if node.target is aten.where.self:
        yield from (_as_mask(args[0], dims, place == 1) for place in (1, 2) if number_in(args[place]) == 0)
    factors = operands_of(node) if node.target is aten.mul.Tensor else args[:1] * (node.target in _KEEPING)
    for factor in filter(is_tensor, factors if depth else ()):
        yield _as_mask(factor, dims)
        if shape_of(factor) == shape_of(node):
            yield from _masks_of_zeros(Labelled(factor, dims), depth - 1)


def _mask_of_reads(node: Node, dims: Dims | None) -> _Mask | None:
    """Outside it, no element of the node makes a difference."""
    while dims is not None and len(node.users) == 1:
        user: Any = next(iter(node.users))
        if not is_tensor(user) or math.prod(shape_of(user)) != math.prod(shape_of(node)):
            return None
        if viewed_by(user):
            node, dims = user, after_view(dims, user)
            continue
        if shape_of(user) != shape_of(node):
            return None
        if user.target is aten.where.self and user.args[1] is not user.args[2]:
            return _as_mask(user.args[0], dims, user.args[2] is node)
        factors = [x for x in operands_of(user) if x is not node and user.target is aten.mul.Tensor]
        if factors and (mask := _as_mask(factors[0], dims)):
            return mask
        node, dims = user, dims if user.target in _HARMLESS else None
    return None


class _Masking(Tensors):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._tiled: dict[tuple[Node, bool], Node] = {}

    def _tiles(self, mask: Node, is_added: bool, most_share: float) -> list[Node]:
        """All who use a mask share one reading of it."""
        if (call := self._tiled.get((mask, is_added))) is None:
            call = self._tiled[mask, is_added] = self.call(tile_mask.OPERATOR, mask, is_added, most_share)
        call.update_arg(2, max(most_share, call.args[2]))  # type: ignore[type-var]
        return [self.call(operator.getitem, call, place) for place in range(2)]

    def _tell(self, node: Node, remark: str) -> None:
        if not is_backward(node):
            choices.tell(
                choices.Choice(costs.QUESTION, costs.COMPUTED, {}, remark=remark),
                node.meta.get("stack_trace"),
            )

    def _pays(self, node: Node, flops: Any) -> bool:
        if not runs_cpp(value_of(node.all_input_nodes[0])):
            self._tell(node, "only the CPU reads masks")
        elif self.hint(flops) < costs.LEAST_MASKED_FLOPS:
            self._tell(node, "reading the mask would cost too much for so little work")
        else:
            return True
        return False

    def mask_product(self, node: Node) -> None:
        *bias, a, b = list[Any](node.args)
        (rows, inner), columns = shape_of(a), shape_of(b)[1]
        of_a, of_b, own = (fresh(shape_of(x)) for x in (a, b, node))
        found = [
            *((masked_mm.RIGHT, mask, of_b, rows) for mask in _masks_of_zeros(Labelled(b, of_b))),
            *((masked_mm.LEFT, mask, of_a, columns) for mask in _masks_of_zeros(Labelled(a, of_a))),
            (masked_mm.RIGHT, _frozen_weights(Labelled(b, of_b)), of_b, rows),
            (masked_mm.RESULT, _mask_of_reads(node, own), own, inner),
        ]
        role, mask, dims, other_side = next((x for x in found if x[1]), found[-1])
        if not mask or not self._pays(node, 2 * rows * inner * columns):
            return
        if (most_share := costs.most_share_of_product(self.hint(other_side), value_of(node).itemsize)) <= 0:
            return self._tell(node, "reading the mask would take as long as the product")
        is_transposed = labels_in(mask.x.dims) == labels_in(dims[::-1])
        matrix = self.arranged(mask.x, dims[::-1] if is_transposed else dims)
        matrix = self.call(aten.logical_not.default, matrix) if mask.is_negated else matrix
        masking: Any = matrix, *self._tiles(matrix, False, most_share), role, is_transposed, most_share
        node.target, node.args = masked_mm.OPERATOR, (a, b, *(bias or [None]), *masking)

    def _has_layout_of(self, node: Node, new: Node) -> bool:
        def strides(x: Node) -> list[Any]:
            return [
                plain(step)
                for y in x.meta["val"]
                for step, n in zip(y.stride(), y.shape, strict=True)
                if plain(n) != 1
            ]

        return strides(node) == strides(new)

    def mask_attention(self, node: Node) -> None:
        """Backward's node follows by itself, as it has the same operands."""
        is_forward, mask = node.target is FLASH_ATTENTION, node.kwargs.get("attn_mask")
        args: Any = node.args
        (q, k, v), options = args[not is_forward :][:3], args[3 if is_forward else 6 :]
        if not isinstance(mask, Node) or any(options) or number_in(mask) is not None:
            return
        width, keys = shape_of(q)[3], shape_of(k)[2]
        fits = isinstance(width, int) and width <= WIDEST and shape_of(mask)[-1] == keys
        if not fits or not self._pays(node, 4 * math.prod(shape_of(q)) * keys):
            return
        most_share = costs.most_share_of_attention(value_of(q).itemsize)
        operands = q, k, v, mask, *self._tiles(mask, True, most_share), node.kwargs.get("scale")
        if is_forward:
            new = self.call(masked_attention.FORWARD, *operands)
        else:
            new = self.call(masked_attention.BACKWARD, *operands, *args[4:6], args[0])
        if self._has_layout_of(node, new):
            node.replace_all_uses_with(new)


def skip_masked_work(graph: Graph) -> None:
    build = None
    for node in list(graph.nodes):
        attends = node.target in (FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD)
        if attends or (is_product(node) and node.target is not aten.bmm.default):
            build = build or _Masking(graph)
            if build.has_known_sizes(node):
                with build.before(node):
                    (build.mask_attention if attends else build.mask_product)(node)
    if build and graph.find_nodes(op="call_function", target=tile_mask.OPERATOR):
        build.tidy()  # the mask of a result may be computed after it
