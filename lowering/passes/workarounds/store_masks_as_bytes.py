"""Has Inductor store the masks that a CPU graph saves as bytes, in graphs that call our kernels.

before:  mask = le(h, 0); return mask
after:   mask = le(h, 0); return view(to(to(mask, float32), uint8), bool)

Inductor's fault: it stores a vector of booleans lane by lane. That takes many times as long as the ReLU that
the mask is for.
"""

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.passes.edges.forms import is_tensor, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST, compares
from sparse_dispatch.lowering.torch_internals import CALLS_ATEN, is_surely_contiguous


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "sparse_dispatch"


def _is_wide_mask(node: Node) -> bool:
    if not (compares(node) and is_tensor(node) and is_tensor(node.args[0])):
        return False
    mask, compared = value_of(node), value_of(node.all_input_nodes[0])
    is_wide = mask.dim() > 1 and mask.dtype == torch.bool and is_surely_contiguous(mask)
    return is_wide and runs_cpp(mask) and compared.is_floating_point()


def store_masks_as_bytes(graph: Graph) -> None:
    if not any(map(_is_ours, graph.nodes)):
        return
    steps = [
        (CAST.default, torch.float32),
        (CAST.default, torch.uint8),
        (torch.ops.aten.view.dtype, torch.bool),
    ]
    for mask in list(filter(_is_wide_mask, graph.nodes)):
        if readers := [user for user in mask.users if user.op == "output" or _is_ours(user)]:
            stored = mask
            for target, dtype in steps:
                with graph.inserting_after(stored), mask.meta["val"].fake_mode:
                    value = target(value_of(stored), dtype)
                    stored = graph.call_function(target, (stored, dtype))
                stored.meta["val"] = value
            stored.meta[CALLS_ATEN] = True  # or Inductor would fuse the view, and store booleans again
            for reader in readers:
                reader.replace_input_with(mask, stored)
