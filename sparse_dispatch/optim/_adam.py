"""Adam and AdamW."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_dispatch.lowering.ir.updates import Rule, Scalar
from sparse_dispatch.optim._base import FusedOptimizer
from sparse_dispatch.optim._numbers import Group


def _step(g: Any, p: Any, mean: Any, square: Any, peak: Any, scale: Any, *scalars: Any) -> tuple[Any, ...]:
    decay, shrink, rate1, beta2, rate2, step_size, correction, eps = scalars
    g = g * scale + p * decay
    mean = mean + (g - mean) * rate1
    square = square * beta2 + g * g * rate2
    peak = square if peak is None else peak.maximum(square)
    return p * shrink - mean * step_size / (peak.sqrt() * correction + eps), mean, square, peak


def _without_peak(g: Any, p: Any, mean: Any, square: Any, *scalars: Any) -> tuple[Any, ...]:
    return _step(g, p, mean, square, None, *scalars)[:3]


class Adam(FusedOptimizer):
    """`torch.optim.Adam`, on the rows that have a gradient. Bias correction counts the table's steps."""

    _twin = torch.optim.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            stochastic_rounding,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _rule(self, p: Tensor, group: Group) -> tuple[Rule, tuple[str, ...]]:
        if group["amsgrad"]:
            return _step, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return _without_peak, ("exp_avg", "exp_avg_sq")

    def _scalars(self, group: Group, step: Scalar, is_first: bool) -> tuple[Scalar, ...]:
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
        decays = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
        corrected = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
        return *decays, 1 - beta1, beta2, 1 - beta2, *corrected, group["eps"]


class AdamW(Adam):
    """`torch.optim.AdamW`, on the rows that have a gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=True,
            stochastic_rounding=stochastic_rounding,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # also after loading the state of an Adam, as in the twin
            group["decoupled_weight_decay"] = True
