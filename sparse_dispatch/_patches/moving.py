"""`Module.to` swaps sparse parameters, which torch refuses once a compiler or a graph refers to them."""

from typing import Any

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import MOVING
from sparse_dispatch._patches.patching import Function, calling, patch, wrapping


def _swap(stock: Function, t1: Any, t2: Any) -> None:
    try:
        stock(t1, t2)
    except RuntimeError:
        if not (type(t1) is type(t2) is SparseTensor and t1.is_leaf and t2.is_leaf):
            raise
        t1.data, t2.data = t2.data, t1.data  # as `Module.to` does with dense parameters


def install() -> None:
    patch(MOVING, lambda: wrapping(MOVING, calling, swap_tensors=_swap))
