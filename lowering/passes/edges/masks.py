"""Makes a gather of the rows that a mask selects, such as the features of the edges that are no self loops.

before:  kept = index(features, [mask])
after:   ids = index(arange(n), [mask]); kept = index(features, [ids])

ATen would store them. A gather is fused into whatever reads it.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.blocks import has_static_rows
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import columns_of, shape_of, value_of

aten = torch.ops.aten

_LEAST_COLUMNS = 8
_BINDINGS = "unbacked_bindings"


def _mask_of(node: Node) -> Node | None:
    listed: Any = node.args[1]
    mask, *others = listed
    is_mask = forms.is_tensor(mask) and value_of(mask).dtype == torch.bool and len(shape_of(mask)) == 1
    return (
        mask
        if is_mask and not others and has_static_rows(node) and columns_of(node) >= _LEAST_COLUMNS
        else None
    )


def gather_masked_rows(graph: Graph) -> None:
    selections = [x for x in graph.find_nodes(op="call_function", target=aten.index.Tensor) if _mask_of(x)]
    if not selections or not forms.edge_counts(graph):
        return
    builder = Builder(graph)
    for node in selections:
        x, mask = value_of(node), _mask_of(node)
        with builder.before(node):
            options = {
                "start": 0,
                "step": 1,
                "dtype": torch.int64,
                "device": x.device,
                "requires_grad": False,
            }
            positions = builder.call(torch.ops.prims.iota.default, builder.size(shape_of(mask)[0]), **options)
            ids = graph.call_function(aten.index.Tensor, (positions, [mask]))
        with x.fake_mode:  # type: ignore[attr-defined]
            ids.meta = {**node.meta, "val": x.new_empty(x.size(0), dtype=torch.int64)}
        node.meta.pop(_BINDINGS, None)  # the number of rows is now found by `ids`
        node.args = node.args[0], [ids]
