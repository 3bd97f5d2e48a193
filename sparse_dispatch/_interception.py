"""Reaches the parts of torch that do not ask a tensor subclass: `torch.func`, `torch.masked` and DDP."""

import functools
from typing import Any

import torch
from torch import nn

from sparse_dispatch import _transforms
from sparse_dispatch._layout import is_sparse
from sparse_dispatch._rules.masked import REDUCTIONS
from sparse_dispatch._tensor import SparseTensor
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
    _reach_data_parallel_engines()


def _reach_data_parallel_engines() -> None:
    from sparse_dispatch.distributed import _engines  # which is built on the rest of the package

    _engines.install()


def _on_submodule(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP's constructor would fail on a native sparse parameter or buffer, before the model is compiled."""
    is_replica = isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module"
    if is_replica and model is not None and any(map(is_sparse, (*model.parameters(), *model.buffers()))):
        _reach_data_parallel_engines()


nn.modules.module.register_module_module_registration_hook(_on_submodule)
