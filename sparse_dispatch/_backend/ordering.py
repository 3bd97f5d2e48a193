"""Computes a @ x @ w, where only `a` is sparse, in the order that the cost model finds quicker.

before:  y = (a @ x) @ w
after:   y = dense_first(a, x, w)

It works on Dynamo's graph, so that backward follows. Sizes are read as hints, which adds no guard.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.graphs import example_of, is_dense, is_pure, name_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.cost.formula import Cost
from sparse_dispatch.lowering.cost.machine import CPU, Machine, nominal
from sparse_dispatch.lowering.primitives import density
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import hint_of

SPARSE_FIRST, DENSE_FIRST = "(A @ X) @ W", "A @ (X @ W)"

# In half precision, the other order's intermediate might overflow.
_DTYPES = (torch.float32, torch.float64)


def _rows_in_use(entries: Entries, rows: int, nnz: int, like: Tensor) -> Tensor:
    """As a column."""
    if entries.layout == "csr":
        return entries.row.diff().unsqueeze(1) > 0  # type: ignore[union-attr]
    counts = segment_reduce(Entries(entries.row, None), None, like.new_ones(nnz), rows)
    return counts.unsqueeze(1) > 0


def dense_first(a: SparseTensor, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """(a @ x) @ w + bias. NaN in `w` still reaches every row, and NaN in an unused row of `x` nothing."""
    if w.requires_grad and torch.is_grad_enabled():
        x = x.where(_rows_in_use(a._pattern.entries.transposed(), a.size(1), a._pattern.nnz, x), 0)
    poison = torch.where(w.detach().isfinite().all(0), 0, torch.nan).to(w.dtype)
    return a @ (x @ w) + (poison if bias is None else poison + bias)


def sparse_first(a: SparseTensor, x: Tensor, w: Tensor) -> Tensor:
    """a @ (x @ w). An empty row still gives zeros, whatever `w` holds."""
    return ((a @ x) @ w).where(_rows_in_use(a._pattern.entries, a.size(0), a._pattern.nnz, x), 0)


IN_GRAPH = (dense_first, sparse_first)


class Sizes(NamedTuple):
    rows: int
    columns: int
    nnz: int
    inputs: int
    outputs: int
    itemsize: int


def seconds_of(
    order: str, written: str, sizes: Sizes, grads: tuple[bool, bool, bool], machine: Machine = CPU
) -> float:
    """Of forward and backward. `grads` says which of a, x and w need a gradient."""
    (rows, columns, nnz, inputs, outputs, itemsize), (of_a, of_x, of_w) = sizes, grads
    if order == SPARSE_FIRST:
        width, height, sparse, dense = inputs, rows, 1 + of_a + of_x, 1 + (of_a or of_x) + of_w
        masks = [rows * outputs] * (1 + any(grads))
    else:
        width, height, sparse, dense = outputs, columns, 1 + of_a + (of_x or of_w), 1 + of_x + of_w
        masks = [inputs * outputs, *[nnz, columns * inputs] * of_w, *[columns * inputs] * (of_w and of_x)]
    product = machine.seconds(density.product_cost(rows, columns, nnz, width, itemsize))
    if machine is not nominal("cuda") and density.is_dense_enough(rows, columns, nnz):
        product = min(
            density.choose_kernel(rows, columns, nnz, width, itemsize, False, machine).costs.values()
        )
    kernels = [choices.dense_product(height, inputs, outputs, itemsize)] * dense
    kernels += [Cost(0, n * itemsize, n * itemsize) for n in masks if order != written]
    return sparse * product + machine.seconds(*kernels)


def choose_order(
    written: str, sizes: Sizes, grads: tuple[bool, bool, bool], machine: Machine = CPU
) -> choices.Choice:
    costs = {
        order: seconds_of(order, written, sizes, grads, machine) for order in (SPARSE_FIRST, DENSE_FIRST)
    }
    return choices.Choice("order", min(costs, key=costs.__getitem__), costs, remark=f"written as {written}")


class _Chain(NamedTuple):
    written: str
    inner: Node
    a: Node
    x: Node
    w: Node
    is_linear: bool  # then w is transposed
    bias: Node | None


def _factors(node: Any) -> tuple[Any, ...] | None:
    if not isinstance(node, Node) or node.kwargs:
        return None
    if name_of(node) == "linear" and len(node.args) in (2, 3):
        return node.args[0], node.args[1], True, (*node.args, None)[2]
    return (
        (*node.args, False, None) if name_of(node) in graphs.MATRIX_PRODUCTS and len(node.args) == 2 else None
    )


def _chain_ending_in(node: Node) -> _Chain | None:
    if not (outer := _factors(node)):
        return None
    if graphs.sparse_example(outer[0]) is not None:
        inner = _factors(outer[1])
        if not inner or outer[2] or inner[3] is not None:
            return None
        return _Chain(DENSE_FIRST, outer[1], outer[0], *inner)
    inner = _factors(outer[0])
    return _Chain(SPARSE_FIRST, outer[0], *inner[:2], *outer[1:]) if inner and not inner[2] else None


def _can_reorder(node: Node, chain: _Chain) -> bool:
    a, dense = graphs.sparse_example(chain.a), [chain.x, chain.w, chain.inner, node]
    if a is None or a.dim() != 2 or a._stored.dim() != 1 or a._pattern.block is not None:
        return False
    if not all(is_dense(n) and example_of(n).dim() == 2 and example_of(n).dtype == a.dtype for n in dense):
        return False
    between = [n for n in node.graph.nodes if chain.inner < n < node]
    has_plain_bias = chain.bias is None or is_dense(chain.bias)
    return (
        a.dtype in _DTYPES and has_plain_bias and len(chain.inner.users) == 1 and all(map(is_pure, between))
    )


def _choice(node: Node, chain: _Chain) -> choices.Choice:
    a, x, w = map(example_of, (chain.a, chain.x, chain.w))
    hints = [hint_of(n) for n in (*a.shape, a._pattern.nnz, x.size(1), example_of(node).size(1))]
    if None in hints:
        return choices.Choice("order", chain.written, {}, remark="a size is not known while compiling")
    of_a, of_x, of_w = (t.requires_grad and example_of(node).requires_grad for t in (a, x, w))
    sizes = Sizes(*hints, x.itemsize)  # type: ignore[arg-type, call-arg]
    return choose_order(chain.written, sizes, (of_a, of_x, of_w), nominal(x.device.type))


def _reorder(node: Node, chain: _Chain) -> None:
    graph = node.graph

    def call(function: Any, *args: Any) -> Node:
        new = graph.call_function(function, args)
        new.meta = {**node.meta, "example_value": None}
        return new

    with graph.inserting_before(node):
        w = call(torch.t, chain.w) if chain.is_linear else chain.w
        if chain.written == SPARSE_FIRST:
            result = call(dense_first, chain.a, chain.x, w, chain.bias)
        else:
            result = call(sparse_first, chain.a, chain.x, w)
    result.meta = node.meta
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    graph.erase_node(chain.inner)


def order_products(root: GraphModule) -> None:
    for module in [m for m in root.modules() if isinstance(m, GraphModule)]:
        for node in list(module.graph.nodes):
            if (chain := _chain_ending_in(node)) and _can_reorder(node, chain):
                choices.tell(choice := _choice(node, chain), node.meta.get("stack_trace"))
                if choice.chosen != chain.written:
                    _reorder(node, chain)
                    module.recompile()
