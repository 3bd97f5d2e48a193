"""`wrap` and `unwrap`."""

import sys
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from sparse_dispatch import _interception, _stock_optimizers
from sparse_dispatch._layout import is_sparse
from sparse_dispatch._modules import unwrap_module, wrap_module
from sparse_dispatch._native import unwrap_tensor, wrap_tensor
from sparse_dispatch._scipy import from_scipy
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import never_compiled

M = TypeVar("M", bound=nn.Module)


def _ready(a: Tensor) -> Tensor:
    _interception.install()
    _stock_optimizers.install()  # it may become a parameter
    return a


@overload
def wrap(x: M) -> M: ...
@overload
def wrap(x: Any) -> Tensor: ...
@never_compiled
def wrap(x: Any) -> Any:
    """A native sparse tensor or a SciPy sparse array as a SparseTensor.

    It shares memory with `x` where it can, and gradients flow back to `x`. A dense tensor or a SparseTensor
    is returned as it is. A module is converted in place: its sparse parameters, buffers and attributes,
    and its embedding tables. Malformed indices raise here.
    """
    if isinstance(x, Tensor):
        if torch.compiler.is_dynamo_compiling() and is_sparse(x):
            return x._leaving_graph_as(native=False)  # type: ignore[attr-defined]
        return _ready(wrap_tensor(x)) if is_sparse(x) else x
    if isinstance(x, nn.Module):
        _interception.install()
        return wrap_module(x)
    scipy = sys.modules.get("scipy.sparse")
    if scipy and scipy.issparse(x):
        return _ready(from_scipy(x))
    raise TypeError(f"wrap: needs a tensor, a SciPy sparse array or a module, not {type(x).__name__}")


@overload
def unwrap(x: M) -> M: ...
@overload
def unwrap(x: Tensor) -> Tensor: ...
@never_compiled
def unwrap(x: Any) -> Any:
    """The inverse of `wrap`: a SparseTensor as a native tensor, or a module converted back in place."""
    if isinstance(x, Tensor):
        if torch.compiler.is_dynamo_compiling() and is_sparse(x):
            return x._leaving_graph_as(native=True)  # type: ignore[attr-defined]
        return unwrap_tensor(x) if isinstance(x, SparseTensor) else x
    if isinstance(x, nn.Module):
        return unwrap_module(x)
    raise TypeError(f"unwrap: needs a tensor or a module, not {type(x).__name__}")
