"""Finds the parameters of a model that may be pruned, with every place that holds each of them."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._pruning.torch_internals import masked_parameters
from sparse_dispatch.lowering.torch_internals import has_plain_storage


class Holder(NamedTuple):
    path: str  # as in the state dict of the unpruned model
    module: nn.Module
    name: str
    masks: list[Tensor]
    # The dimension of the outputs, if the module multiplies its input by this parameter.
    outputs_dim: int | None

    @property
    def mask(self) -> Tensor | None:
        return functools.reduce(torch.mul, self.masks) if self.masks else None


class Weight(NamedTuple):
    parameter: Tensor
    holders: list[Holder]
    shares_memory: bool  # with another parameter


def outputs_dim_of(module: nn.Module, name: str, parameter: Tensor) -> int | None:
    if name != "weight" or parameter.dim() != 2:
        return None
    if isinstance(module, nn.Linear):
        return 0
    return 1 if getattr(module, "nf", None) == parameter.size(1) else None  # Hugging Face's Conv1D


def _holders(model: nn.Module) -> Iterator[tuple[Tensor, Holder]]:
    # Attention hands the weight of its output layer to functions that take only dense ones.
    never_called = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    skipped: set[nn.Module] = set()
    for prefix, module in model.named_modules():
        if module in skipped:
            continue
        found: dict[str, Any] = {
            name: (parameter, [])
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        for name, parameter, masks in masked_parameters(module):
            found[name] = parameter, masks
            if parametrize.is_parametrized(module, name):
                skipped.add(module.get_submodule(f"parametrizations.{name}"))
            else:
                del found[f"{name}_orig"]
        for name, (parameter, masks) in found.items():
            path = f"{prefix}.{name}" if prefix else name
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"sparsify: {path} has no shape yet; run the model once first")
            dim = None if module in never_called else outputs_dim_of(module, name, parameter)
            yield parameter, Holder(path, module, name, masks, dim)


def weights_of(model: nn.Module) -> list[Weight]:
    """Those that are masked, or that a linear layer holds."""
    holders: dict[Tensor, list[Holder]] = {}
    for parameter, holder in _holders(model):
        holders.setdefault(parameter, []).append(holder)
    addresses = {p: p.data_ptr() for p in holders if not is_sparse(p) and has_plain_storage(p) and p.numel()}
    users = Counter(addresses.values())
    return [
        Weight(p, found, p in addresses and users[addresses[p]] > 1)
        for p, found in holders.items()
        if any(x.masks or x.outputs_dim is not None or isinstance(x.module, nn.Linear) for x in found)
        if p.dim() == 2 or any(x.masks for x in found)
    ]
