"""Keeps the pruned entries of a parameter that stays dense at zero, once its mask is gone."""

from typing import Any

import torch
from torch import Tensor, nn

_ATTRIBUTE = "_sparse_dispatch_kept_zeros"


class _GradientMask:
    """A tensor's hooks are lost in copies and pickles, so the module holds this, which registers again."""

    def __init__(self, parameter: Tensor, kept: Tensor) -> None:
        self.__setstate__({"parameter": parameter, "kept": kept})

    def __getstate__(self) -> dict[str, Tensor]:
        return {"parameter": self.parameter, "kept": self.kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parameter, self.kept = state["parameter"], state["kept"]
        is_trained = self.parameter.requires_grad
        self.handle = self.parameter.requires_grad_().register_hook(self)
        self.parameter.requires_grad_(is_trained)

    def trained(self) -> Tensor:
        self.kept = self.kept.to(self.parameter.device)
        return torch.logical_or(self.kept, self.parameter)  # a checkpoint may have filled a pruned place

    def __call__(self, grad: Tensor) -> Tensor:
        return grad * self.trained()


torch.serialization.add_safe_globals([_GradientMask])


def keep_zeros(module: nn.Module, name: str, kept: Tensor) -> None:
    vars(module).setdefault(_ATTRIBUTE, {})[name] = _GradientMask(module.get_parameter(name), kept)


def earlier_mask(module: nn.Module, name: str) -> Tensor | None:
    found: _GradientMask | None = vars(module).get(_ATTRIBUTE, {}).get(name)
    return None if found is None else found.trained()


def release_zeros(module: nn.Module, name: str) -> None:
    if found := vars(module).get(_ATTRIBUTE, {}).pop(name, None):
        found.handle.remove()
