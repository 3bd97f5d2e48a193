"""`compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch._native import wrap_tensor
from sparse_dispatch.lowering.torch_internals import map_instances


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

    compiled = torch.compile(model, backend=_backend.backend, **options)
    # Without the hooks, graphs break at sparse tensors. Wrapped ones still reach our kernels there.
    return compiled if _backend.hooks_fit else _wrapping_arguments(compiled)
