"""Turns masked attention that is written out into `scaled_dot_product_attention`, whose mask the passes read.

before:  y = (q @ k.mT * scale).masked_fill(hidden, -inf).softmax(-1) @ v
after:   y = attend(q, k, v, scale, [hidden], [False], nan)

It works on Dynamo's graph, so that backward follows.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.graphs import example_of, is_dense, is_pure, name_of
from sparse_dispatch.lowering.cost.zeros import LEAST_MASKED_FLOPS
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.kernels.cpu.tile_mask import lowest_in
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.passes.edges.forms import plain
from sparse_dispatch.lowering.torch_internals import hint_of

_CASTS = ("to", "type_as", "float", "contiguous")
_IN_PLACE = {"imul": "mul", "itruediv": "div", "truediv": "div", "iadd": "add"}

Order = list[int] | None  # of a permutation


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    masks: Sequence[Tensor],
    shown: Sequence[bool],
    empty: float,
) -> Tensor:
    """A boolean mask shows the scores where it is `shown`; another is added to them.

    A row with nothing shown gets `empty` times the mean of the values, as a softmax gives it.
    """
    if masks[0].dtype == torch.bool:
        mask = functools.reduce(
            operator.and_, (x if true else ~x for x, true in zip(masks, shown, strict=True))
        )
        has_entries = mask.any(-1, keepdim=True)
    else:
        mask = masks[0]
        has_entries = mask.amax(-1, keepdim=True) != -math.inf
    batch = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    operands = [*(x.expand(*batch, -1, -1) for x in (q, k, v)), mask]
    operands = [x if x.stride(-1) == 1 else x.contiguous() for x in operands]
    q4, k4, v4, mask = (x[(None,) * (4 - x.dim())] for x in operands)
    out = torch.nn.functional.scaled_dot_product_attention(q4, k4, v4, mask, scale=scale)[
        (0,) * (2 - len(batch))
    ]
    if empty != 0:
        out = out + torch.where(has_entries, 0, empty).to(v.dtype) * v.mean(-2, keepdim=True)
    return out.contiguous()


IN_GRAPH = (attend,)


def _as_matmul(node: Node) -> tuple[Any, Order, Any, Order, Order] | None:
    """It is (a.permute(first) @ b.permute(second)).permute(third)."""
    args: Any = node.args
    if name_of(node) in graphs.DENSE_PRODUCTS and len(args) == 2 and not node.kwargs:
        return (
            (args[0], None, args[1], None, None)
            if all(is_dense(x) and example_of(x).dim() > 1 for x in args)
            else None
        )
    if (
        name_of(node) != "einsum"
        or len(args) != 3
        or not isinstance(args[0], str)
        or not all(map(is_dense, args[1:]))
    ):
        return None
    terms = args[0].replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or "->" not in args[0]:
        return None
    ranks = [example_of(x).dim() for x in (*args[1:], node)]
    a, b, c = (
        term.replace("...", "0123456789"[: max(rank - len(term) + 3, 0)][::-1])
        for term, rank in zip(terms, ranks, strict=True)
    )
    batch, rows, columns = (
        [n for n in c if (n in a, n in b) == places]
        for places in ((True, True), (True, False), (False, True))
    )
    inner = [n for n in a if n in b and n not in c]
    if not (len(rows) == len(columns) == len(inner) == 1 and len(a) == len(b) == len(c) == len(batch) + 2):
        return None
    first, second = (
        [term.index(n) for n in (*batch, *rest)] for term, rest in ((a, rows + inner), (b, inner + columns))
    )
    return args[1], first, args[2], second, [(batch + rows + columns).index(n) for n in c]


def _is_identity(order: Order) -> bool:
    return order is None or order == sorted(order)


def _argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if len(node.args) > place else node.kwargs.get(name, default)


def _spelling(mask: Node, shown: bool) -> Any:
    """Equal for masks that the program computes twice in the same way."""
    if name_of(mask) in ("invert", "logical_not") and example_of(mask.args[0]).dtype == torch.bool:
        return _spelling(mask.all_input_nodes[0], not shown)
    return (mask.target, mask.args, mask.kwargs) if name_of(mask) in ("eq", "ne") else mask, shown


@dataclass
class _Chain:
    """The steps from the scores to the weights."""

    scores: Node
    nodes: list[Node]
    scale: float = 1.0
    masks: list[Node] = field(default_factory=list)
    shown: list[bool] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)
    empty: float | None = None  # known from the softmax on

    def _fill(self, node: Node, name: str) -> tuple[Node, bool, float] | None:
        """The mask, the truth value at which the scores stay, and what replaces the others."""
        args: Any = node.args
        if len(args) != 3 or node.kwargs or name not in ("masked_fill", "where"):
            return None
        if name == "masked_fill" or node.op == "call_method":
            (x, mask, fill), shown = args, name == "where"
        else:
            mask, shown = args[0], args[1] in self.nodes
            x, fill = args[1:] if shown else args[:0:-1]
        is_plain = x in self.nodes and is_dense(mask) and isinstance(fill, int | float)
        return (mask, shown, fill) if is_plain and example_of(mask).dtype == torch.bool else None

    def _takes_scores(self, node: Node, name: str) -> bool:
        others: Any = [x for x in node.args if x not in self.nodes]
        has_one = len(node.args) == 2 and len(others) == 1 and not node.kwargs
        is_added = len(self.masks) > len(self.fills)
        scales = has_one and (name == "mul" or (name == "div" and node.args[0] in self.nodes))
        if scales and isinstance(others[0], int | float) and others[0] > 0 and not is_added:
            factor = others[0] if name == "mul" else 1 / others[0]
            self.scale, self.fills = self.scale * factor, [fill * factor for fill in self.fills]
        elif (found := self._fill(node, name)) and not is_added:
            for held, new in zip((self.masks, self.shown, self.fills), found, strict=True):
                held.append(new)  # type: ignore[attr-defined]
        elif name == "add" and has_one and is_dense(others[0]) and not self.masks:
            # Under finfo.min in a whole row, the fused kernel's gradients are not those of the softmax.
            self.masks.append(others[0])
            return (
                example_of(others[0]).dtype == example_of(self.scores).dtype
                and not example_of(node).requires_grad
            )
        elif name == "softmax" and _argument(node, 1, "dim") in (-1, example_of(node).dim() - 1):
            self.empty = math.nan if set(self.fills) <= {-math.inf} else 1.0
            lowest = lowest_in(example_of(self.scores).dtype)
            return (
                bool(self.masks) and len(set(self.fills)) < 2 and all(fill <= lowest for fill in self.fills)
            )
        else:
            return False
        return True

    def _takes_weights(self, node: Node, name: str) -> bool:
        if name == "dropout":
            return _argument(node, 1, "p") == 0 or False in (
                _argument(node, 2, "training"),
                node.kwargs.get("train"),
            )
        if name == "nan_to_num" and _argument(node, 1, "nan") in (None, 0):
            self.empty = self.empty if self.empty == self.empty else 0.0
            return True
        if (found := self._fill(node, name)) and found[2] == 0 and len(self.fills) == 1:
            self.empty = 0.0
            return bool(_spelling(*found[:2]) == _spelling(self.masks[0], self.shown[0]))
        return False

    def takes(self, node: Node) -> bool:
        name, (x, y) = name_of(node).rstrip("_"), map(example_of, (self.scores, node))
        if not is_dense(node) or [*map(plain, x.shape)] != [*map(plain, y.shape)]:
            return False
        if y.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)) or y.device != x.device:
            return False
        if name in _CASTS:
            return node.args[0] in self.nodes
        return (self._takes_scores if self.empty is None else self._takes_weights)(
            node, _IN_PLACE.get(name, name)
        )


def _chain_from(scores: Node) -> tuple[_Chain, Node] | None:
    """And the product that ends it. Each step must be the only reader of the one before."""
    chain, node = _Chain(scores, [scores]), scores
    while pending := sorted({user for x in chain.nodes for user in x.users if user > node}):
        while (node := node.next) is not pending[0]:
            if not is_pure(node):
                return None
        is_in_place = name_of(node).endswith("_") or name_of(node) in ("imul", "itruediv", "iadd")
        if len(pending) > 1 and not (is_in_place and node.args[0] in chain.nodes):
            return None
        if chain.empty is not None and _as_matmul(node):
            return chain, node
        if not chain.takes(node) or (is_in_place and node.args[0] not in chain.nodes):
            return None
        chain.nodes.append(node)
    return None


def _fits(chain: _Chain, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> bool:
    """Whether the fused kernel takes these, and has enough to do. `k` is transposed."""
    scores = example_of(chain.scores)
    hints: Any = [hint_of(n) for n in (*scores.shape, q.size(-1))]
    return (
        runs_cpp(q)
        and q.dtype in FLOATS
        and all(x.dtype == q.dtype and x.dim() <= 4 for x in (q, k, v, scores, out))
        and plain(q.size(-1)) == plain(k.size(-2)) == plain(v.size(-1))
        and plain(k.size(-1)) == plain(v.size(-2))
        and all(x.dim() and plain(x.size(-1)) == plain(k.size(-1)) for x in map(example_of, chain.masks))
        and None not in hints
        and 4 * math.prod(hints) >= LEAST_MASKED_FLOPS
    )


def _rewrite(scores: Node, is_dry_run: bool) -> bool:
    if (
        not scores.users
        or not (first := _as_matmul(scores))
        or not _is_identity(first[4])
        or not (found := _chain_from(scores))
    ):
        return False
    chain, end = found
    weights, weights_order, v, v_order, out_order = _as_matmul(end)  # type: ignore[misc]
    if weights not in chain.nodes or v in chain.nodes or not _is_identity(weights_order):
        return False
    operands = [first[:2], first[2:4], (v, v_order)]
    examples = [example_of(x) if order is None else example_of(x).permute(order) for x, order in operands]
    if not _fits(chain, *examples, example_of(end)):  # type: ignore[call-arg]
        return False
    if is_dry_run:
        return True

    def call(function: Any, *args: Any) -> Node:
        node = end.graph.call_function(function, args)
        node.meta = {**end.meta, "example_value": None}
        return node

    with end.graph.inserting_before(end):
        q, k, v = (x if _is_identity(order) else call(torch.permute, x, order) for x, order in operands)
        result = call(
            attend, q, call(torch.transpose, k, -1, -2), v, chain.scale, chain.masks, chain.shown, chain.empty
        )
        result = result if _is_identity(out_order) else call(torch.permute, result, out_order)
    result.meta = end.meta
    end.replace_all_uses_with(result)
    for node in (end, *chain.nodes[::-1]):
        end.graph.erase_node(node)
    return True


def fuse_in_place(graph: GraphModule) -> None:
    for node in list(graphs.all_nodes(graph)):
        _rewrite(node, is_dry_run=False)
    graphs.recompile(graph)


def with_fused_attention(graph: GraphModule) -> GraphModule:
    """A copy, if anything changes: Dynamo goes on to read its own."""
    if not any(_rewrite(node, is_dry_run=True) for node in graphs.all_nodes(graph)):
        return graph
    fuse_in_place(graph := graphs.copy_of(graph))
    return graph
