"""Passes over the ATen graphs that Inductor is about to compile."""

from collections.abc import Callable, Sequence

from torch.fx import Graph

from sparse_dispatch.lowering.passes.edges import fuse_edges
from sparse_dispatch.lowering.passes.edges.aggregations import order_aggregations
from sparse_dispatch.lowering.passes.edges.masks import gather_masked_rows
from sparse_dispatch.lowering.passes.edges.products import move_products
from sparse_dispatch.lowering.passes.fuse_epilogues import fuse_epilogues
from sparse_dispatch.lowering.passes.group_products import group_products
from sparse_dispatch.lowering.passes.pack_layers import pack_layers
from sparse_dispatch.lowering.passes.prepare_indices import prepare_indices
from sparse_dispatch.lowering.passes.scatter_in_place import scatter_in_place
from sparse_dispatch.lowering.passes.tiles import fuse_tiles
from sparse_dispatch.lowering.passes.workarounds.broadcast_outer_products import broadcast_outer_products
from sparse_dispatch.lowering.passes.workarounds.keep_overwritten import keep_overwritten
from sparse_dispatch.lowering.passes.workarounds.leave_to_aten import leave_to_aten
from sparse_dispatch.lowering.passes.workarounds.name_sizes import name_sizes
from sparse_dispatch.lowering.passes.workarounds.pick_by_aten import pick_by_aten
from sparse_dispatch.lowering.passes.workarounds.round_compared import round_compared
from sparse_dispatch.lowering.passes.workarounds.store_masks_as_bytes import store_masks_as_bytes
from sparse_dispatch.lowering.passes.workarounds.unalias_index_put import unalias_index_put
from sparse_dispatch.lowering.passes.zeros import ZERO_PASSES

JOINT_PASSES = (
    broadcast_outer_products,
    gather_masked_rows,
    group_products,
    move_products,
    order_aggregations,
    fuse_tiles,
    fuse_edges,
    round_compared,
    pack_layers,
    *ZERO_PASSES,
    prepare_indices,
)
LAST_JOINT_PASSES = (keep_overwritten, name_sizes)
POST_GRAD_PASSES = (
    fuse_epilogues,
    scatter_in_place,
    unalias_index_put,
    leave_to_aten,
    pick_by_aten,
    store_masks_as_bytes,
)


def _run(passes: Sequence[Callable[[Graph], None]], graph: Graph) -> None:
    for rewrite in passes:
        rewrite(graph)
        graph.lint()


def run_joint_passes(graph: Graph, skip_zeros: bool = True) -> None:
    """On forward and backward together, before the partitioner chooses what to save."""
    _run([rewrite for rewrite in JOINT_PASSES if skip_zeros or rewrite not in ZERO_PASSES], graph)


def run_last_joint_passes(graph: Graph) -> None:
    """Just before the partitioner: Inductor's own passes would remove what these add."""
    _run(LAST_JOINT_PASSES, graph)


def run_post_grad_passes(graph: Graph) -> None:
    """On the forward and the backward graph, once the partitioner has split them."""
    _run(POST_GRAD_PASSES, graph)
