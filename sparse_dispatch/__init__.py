"""Sparse tensors and sparse gradients that work wherever dense ones do.

The names in `__all__` are the public API. Everything else, `lowering` included, may change.
"""

from sparse_dispatch import _rules, optim  # noqa: F401  (importing _rules registers them)
from sparse_dispatch._compile import compile
from sparse_dispatch._fallback import FallbackError, FallbackWarning, strict
from sparse_dispatch._layout import is_sparse
from sparse_dispatch._scipy import to_scipy
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch._wrap import unwrap, wrap

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "SparseTensor",
    "compile",
    "is_sparse",
    "optim",
    "strict",
    "to_scipy",
    "unwrap",
    "wrap",
]
