"""The Triton kernels and their launchers."""

from sparse_dispatch.lowering.kernels.triton.sampled_dot import sampled_dot
from sparse_dispatch.lowering.kernels.triton.segment_reduce import segment_reduce

__all__ = ["sampled_dot", "segment_reduce"]
