"""Launchers for the C++ kernels in csrc/."""

from sparse_dispatch.lowering.kernels.cpu.sampled_dot import sampled_dot
from sparse_dispatch.lowering.kernels.cpu.segment_reduce import segment_reduce

__all__ = ["sampled_dot", "segment_reduce"]
