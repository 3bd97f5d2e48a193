"""Registration in the `sparse_dispatch` operator namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering import torch_internals
from sparse_dispatch.lowering.dtypes import FLOATS

_library = torch.library.Library("sparse_dispatch", "DEF")

# The operators take any strides. They look their indices up on the host, which a CUDA graph can't replay.
_TAGS = (torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag)


def define(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sparse_dispatch::{name}", fake, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.sparse_dispatch, name).default
    return operator


def needs_autograd(*tensors: Tensor | None) -> bool:
    """False only if no derivative of any kind is being taken."""
    if torch_internals.functorch_is_active() or torch_internals.forward_ad_is_active():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def can_skip_operators(*tensors: Tensor) -> bool:
    """Whether a CPU kernel may take these directly, as nothing traces, profiles or differentiates them."""
    if torch_internals.operators_are_watched():
        return False
    for x in tensors:
        if type(x) is not Tensor or not x.is_cpu or x.dtype not in FLOATS or torch_internals.is_lazy(x):
            return False
        if x.requires_grad and torch.is_grad_enabled():
            return False
    return True
