"""take_lines, as ATen operators on the device."""

from sparse_dispatch.lowering.kernels.reference.take_lines import take_lines

__all__ = ["take_lines"]
