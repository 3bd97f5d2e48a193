"""`wrap`, `unwrap` and `compile`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from sparse_dispatch._core.activation import first_use
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.table import mark_tables
from sparse_dispatch._modules import unwrap_module, wrap_module
from sparse_dispatch._scipy import from_scipy
from sparse_dispatch.lowering.torch_internals import map_instances, never_compiled

M = TypeVar("M", bound=nn.Module)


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
        if is_sparse(x):
            first_use()
        return wrap_tensor(x)
    if isinstance(x, nn.Module):
        first_use()
        return wrap_module(x)
    scipy = sys.modules.get("scipy.sparse")
    if scipy and scipy.issparse(x):
        first_use()
        return from_scipy(x)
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


def _wrapping_arguments(compiled: Any) -> Any:
    if isinstance(compiled, nn.Module):
        compiled.register_forward_pre_hook(
            lambda _, *arguments: map_instances(Tensor, wrap_tensor, arguments), with_kwargs=True
        )
        return compiled

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_instances(Tensor, wrap_tensor, (args, kwargs))
        return compiled(*args, **kwargs)

    return call


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`torch.compile` with the "sparse_dispatch" backend; it takes the same other arguments."""
    if options.pop("backend", "sparse_dispatch") != "sparse_dispatch":
        raise ValueError("compile: the backend is always sparse_dispatch; use torch.compile for another")
    if model is None:
        return functools.partial(compile, **options)
    from sparse_dispatch import _backend  # importing Dynamo takes seconds

    if isinstance(model, nn.Module):
        mark_tables(model)  # a frame that Dynamo leaves to eager mode must give the same gradients
    compiled = torch.compile(model, backend=_backend.backend, **options)
    # Without the hooks, graphs break at sparse tensors. Wrapped ones still reach our kernels there.
    return compiled if _backend.hooks_fit else _wrapping_arguments(compiled)
