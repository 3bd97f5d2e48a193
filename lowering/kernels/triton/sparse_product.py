"""sparse_product, as ATen operators on the device."""

from sparse_dispatch.lowering.kernels.reference.sparse_product import sampled_sparse_dot, sparse_product

__all__ = ["sampled_sparse_dot", "sparse_product"]
