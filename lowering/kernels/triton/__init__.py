"""The Triton kernels and their launchers. Work that has none runs as ATen operators on the device."""

from sparse_dispatch.lowering.kernels.reference import sampled_sparse_dot, sparse_product, take_lines
from sparse_dispatch.lowering.kernels.triton.repeat_indices import repeat_indices
from sparse_dispatch.lowering.kernels.triton.sampled_dot import sampled_dot
from sparse_dispatch.lowering.kernels.triton.segment_argmax import segment_argmax
from sparse_dispatch.lowering.kernels.triton.segment_reduce import segment_reduce
from sparse_dispatch.lowering.kernels.triton.update_rows import update_rows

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
