"""Selects from a product of sparse matrices as it is computed, so that the product is never stored.

before:  values, indices = (a @ b).topk(k, dim)
after:   values, indices = topk_of_product(a, b, k, dim, largest)

It works on Dynamo's graph, so that backward reads only the selected entries.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._rules import sorting
from sparse_dispatch.lowering.torch_internals import ASSERT_SCALAR


def topk_of_product(a: Any, b: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return torch.return_types.topk(sorting.topk_of_product(a, b, k, dim % 2, largest))


IN_GRAPH = (topk_of_product,)


def _assertions_from(node: Node) -> list[Node] | None:
    """The nodes from this one to Dynamo's assertions about sizes, if it leads to nothing else."""
    if not node.users:
        return [node] if node.target is ASSERT_SCALAR else None
    found = [*map(_assertions_from, node.users)]
    return None if None in found else [node, *(x for nodes in found for x in nodes or ())]


def _replaced_with(selection: Node) -> set[Node]:
    """The product and the assertions about it, if only the selection reads it."""
    product: Any = selection.args[0]
    if (
        not isinstance(product, Node)
        or graphs.name_of(product) not in graphs.MATRIX_PRODUCTS
        or product.kwargs
    ):
        return set()
    factors = [*map(graphs.sparse_example, product.args)]
    others = [_assertions_from(user) for user in product.users if user is not selection]
    if (
        len(factors) != 2
        or None in others
        or "out" in selection.kwargs
        or not sorting.can_select_from(*factors)
    ):
        return set()
    replaced = {product, *(node for nodes in others for node in nodes or ())}
    between = [node for node in selection.graph.nodes if product < node < selection and node not in replaced]
    return replaced if all(map(graphs.is_pure, between)) else set()


def select_from_products(root: GraphModule) -> None:
    for module in [m for m in root.modules() if isinstance(m, GraphModule)]:
        for node in [x for x in module.graph.nodes if graphs.name_of(x) == "topk" and x.args]:
            product: Any = node.args[0]
            if replaced := _replaced_with(node):
                with module.graph.inserting_before(node):
                    fused = module.graph.call_function(
                        topk_of_product, product.args + node.args[1:], node.kwargs
                    )
                fused.meta = node.meta
                node.replace_all_uses_with(fused)
                for old in sorted({node, *replaced}, reverse=True):
                    module.graph.erase_node(old)
                module.recompile()
