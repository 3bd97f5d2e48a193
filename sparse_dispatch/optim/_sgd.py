"""SGD."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_dispatch.lowering.ir.updates import Rule, Scalar
from sparse_dispatch.optim._base import FusedOptimizer
from sparse_dispatch.optim._numbers import Group


def _plain(g: Any, p: Any, scale: Any, lr: Any, decay: Any) -> tuple[Any, ...]:
    return (p - (g * scale + p * decay) * lr,)


def _with_momentum(g: Any, p: Any, buffer: Any, scale: Any, *scalars: Any) -> tuple[Any, ...]:
    decay, momentum, undamped, gradient_rate, buffer_rate = scalars
    g = g * scale + p * decay
    buffer = buffer * momentum + g * undamped
    return p - (g * gradient_rate + buffer * buffer_rate), buffer


class SGD(FusedOptimizer):
    """`torch.optim.SGD`, on the rows that have a gradient."""

    _twin = torch.optim.SGD
    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            stochastic_rounding,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _rule(self, p: Tensor, group: Group) -> tuple[Rule, tuple[str, ...]]:
        return (_plain, ()) if group["momentum"] == 0 else (_with_momentum, ("momentum_buffer",))

    def _scalars(self, group: Group, step: Scalar, is_first: bool) -> tuple[Scalar, ...]:
        lr, decay, momentum = group["lr"], group["weight_decay"], group["momentum"]
        if momentum == 0:
            return lr, decay
        rates = (lr, lr * momentum) if group["nesterov"] else (0, lr)
        return decay, momentum, 1 if is_first else 1 - group["dampening"], *rates

    def _first_step_differs(self, group: Group) -> bool:
        return bool(group["momentum"] and group["dampening"])
