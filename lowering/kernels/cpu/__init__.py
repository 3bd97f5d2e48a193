"""Launchers for the C++ kernels in csrc/."""

from sparse_dispatch.lowering.kernels.cpu.repeat_indices import repeat_indices
from sparse_dispatch.lowering.kernels.cpu.sampled_dot import sampled_dot
from sparse_dispatch.lowering.kernels.cpu.segment_argmax import segment_argmax
from sparse_dispatch.lowering.kernels.cpu.segment_reduce import segment_reduce
from sparse_dispatch.lowering.kernels.cpu.sparse_product import sampled_sparse_dot, sparse_product
from sparse_dispatch.lowering.kernels.cpu.take_lines import take_lines
from sparse_dispatch.lowering.kernels.cpu.update_rows import update_rows

__all__ = [
    "repeat_indices",
    "sampled_dot",
    "sampled_sparse_dot",
    "segment_argmax",
    "segment_reduce",
    "sparse_product",
    "take_lines",
    "update_rows",
]
