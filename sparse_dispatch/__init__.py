"""Sparse tensors and sparse gradients that work wherever dense ones do.

The names in `__all__` are the public API. Everything else, `lowering` included, may change.
"""

import importlib
from typing import TYPE_CHECKING

from sparse_dispatch import _patches, _rules, optim  # noqa: F401  (the first two register themselves)
from sparse_dispatch._api import compile, unwrap, wrap
from sparse_dispatch._core.fallback import FallbackError, FallbackWarning, strict
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._explain import explain, spy
from sparse_dispatch._export import export, package
from sparse_dispatch._pruning import sparsify
from sparse_dispatch._scipy import to_scipy

__all__ = [
    "FallbackError",
    "FallbackWarning",
    "SparseTensor",
    "compile",
    "distributed",
    "explain",
    "export",
    "is_sparse",
    "optim",
    "package",
    "sparsify",
    "spy",
    "strict",
    "to_scipy",
    "unwrap",
    "wrap",
]

if TYPE_CHECKING:
    from sparse_dispatch import distributed
else:

    def __getattr__(name):
        if name != "distributed":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")  # on first use, to keep importing quick
