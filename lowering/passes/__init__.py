"""Passes over the ATen graphs that Inductor is about to compile."""

from torch.fx import Graph

from sparse_dispatch.lowering.passes.edges import fuse_edges
from sparse_dispatch.lowering.passes.fuse_epilogues import fuse_epilogues
from sparse_dispatch.lowering.passes.name_sizes import unmark_sizes
from sparse_dispatch.lowering.passes.scatter_in_place import scatter_in_place

JOINT_PASSES = (fuse_edges,)
POST_GRAD_PASSES = (unmark_sizes, fuse_epilogues, scatter_in_place)


def run_joint_passes(graph: Graph) -> None:
    """On forward and backward together, before the partitioner chooses what to save."""
    for rewrite in JOINT_PASSES:
        rewrite(graph)
        graph.lint()


def run_post_grad_passes(graph: Graph) -> None:
    """On the forward and the backward graph, once the partitioner has split them."""
    for rewrite in POST_GRAD_PASSES:
        rewrite(graph)
        graph.lint()
