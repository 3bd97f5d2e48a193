"""Launchers for the C++ kernels in csrc/."""

from sparse_dispatch.lowering.kernels.cpu.sampled_dot import sampled_dot
from sparse_dispatch.lowering.kernels.cpu.segment_argmax import segment_argmax
from sparse_dispatch.lowering.kernels.cpu.segment_reduce import segment_reduce
from sparse_dispatch.lowering.kernels.cpu.update_rows import update_rows

__all__ = ["sampled_dot", "segment_argmax", "segment_reduce", "update_rows"]
