"""The Triton kernels and their launchers."""

from sparse_dispatch.lowering.kernels.triton.sampled_dot import sampled_dot
from sparse_dispatch.lowering.kernels.triton.segment_argmax import segment_argmax
from sparse_dispatch.lowering.kernels.triton.segment_reduce import segment_reduce
from sparse_dispatch.lowering.kernels.triton.update_rows import update_rows

__all__ = ["sampled_dot", "segment_argmax", "segment_reduce", "update_rows"]
