"""Reaches the parts of torch that do not ask a tensor subclass, such as `torch.func` and DDP."""

import functools
from typing import Any

import torch

from sparse_dispatch import _transforms
from sparse_dispatch._layout import is_sparse
from sparse_dispatch._rules.masked import REDUCTIONS
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.cost import flop_counter
from sparse_dispatch.lowering.torch_internals import intercept_in_place, intercept_transforms


def _masked(stock: Any, name: str, input: Any, *args: Any, **kwargs: Any) -> Any:
    # To Dynamo, a native tensor in a graph of this backend has the methods of ours.
    if isinstance(input, SparseTensor) or (torch.compiler.is_dynamo_compiling() and is_sparse(input)):
        return input._by_rule("masked." + name, *args, **kwargs)
    return stock(input, *args, **kwargs)


@functools.cache
def install() -> None:
    """Called when the first tensor is wrapped or compiled, so that other programs never see these."""
    intercept_transforms(grad=_transforms.grad, vjp=_transforms.vjp, vmap=_transforms.vmap)
    for name in REDUCTIONS:
        intercept_in_place(getattr(torch.masked, name), _masked)
    flop_counter.install()
    from sparse_dispatch.distributed import _engines  # which is built on the rest of the package

    _engines.install()
