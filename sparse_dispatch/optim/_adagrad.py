"""Adagrad, with a sum for each element or for each row."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.ir.updates import Rule, Scalar, row_mean
from sparse_dispatch.optim._base import FusedOptimizer
from sparse_dispatch.optim._numbers import Group
from sparse_dispatch.optim._sparse_parameters import state_as_sparse


def _by_element(g: Any, p: Any, total: Any, scale: Any, lr: Any, decay: Any, eps: Any) -> tuple[Any, ...]:
    g = g * scale + p * decay
    total = total + g * g
    return p - g * lr / (total.sqrt() + eps), total


def _by_row(g: Any, p: Any, total: Any, scale: Any, lr: Any, decay: Any, eps: Any) -> tuple[Any, ...]:
    g = g * scale + p * decay
    total = total + row_mean(g * g)
    return p - g * (lr / (total.sqrt() + eps)), total


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`, on the rows that have a gradient."""

    _twin = torch.optim.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool = False,
    ) -> None:
        super().__init__(
            params,
            stochastic_rounding,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            differentiable=differentiable,
        )
        # The twin makes its state at once, and expects to find it in a state dict.
        for group in self.param_groups:
            for p in group["params"]:
                if not is_sparse(p):
                    self.state[p] = {
                        "step": torch.zeros((), device="cpu"),
                        "sum": self._new_state(p, p, group),
                    }

    def state_dict(self) -> dict[str, Any]:
        """A sparse parameter gets its state at its first step, but a checkpoint needs a place to load it."""
        saved = super().state_dict()
        for group, listed in zip(self.param_groups, saved["param_groups"], strict=False):
            for p, key in zip(group["params"], listed["params"], strict=False):
                if isinstance(p, SparseTensor) and p.requires_grad and not saved["state"].get(key):
                    merged = coalesced(p.detach())  # type: ignore[arg-type]
                    state = {
                        "step": torch.zeros((), device="cpu"),
                        "sum": self._new_state(p, merged._stored, group),
                    }
                    saved["state"][key] = state_as_sparse(merged, state)
        return saved

    def share_memory(self) -> None:
        """Moves the state to shared memory, for training in several processes at once."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _initial_value(self, group: Group) -> float:
        return float(group["initial_accumulator_value"])

    def _rule(self, p: Tensor, group: Group) -> tuple[Rule, tuple[str, ...]]:
        return _by_row if self._has_state_by_row(p) else _by_element, ("sum",)

    def _scalars(self, group: Group, step: Scalar, is_first: bool) -> tuple[Scalar, ...]:
        lr = group["lr"] / (1 + (step - 1) * group["lr_decay"]) if group["lr_decay"] else group["lr"]
        return lr, group["weight_decay"], group["eps"]


class RowwiseAdagrad(Adagrad):
    """Adagrad that keeps one sum for each row, of the mean of the row's squared gradient.

    A vector, or a sparse parameter, keeps one for each element.
    """

    def _has_state_by_row(self, p: Tensor) -> bool:
        return p.dim() > 1 and not is_sparse(p)

    def _update_with_torch(self, parameters: list[Tensor], group: Group) -> None:
        super()._update_with_torch([p for p in parameters if p.dim() < 2], group)
        for p in (p for p in parameters if p.dim() > 1):
            state, grad = self.state[p], cast(Tensor, p.grad)
            if not state:
                state.update(step=torch.zeros((), device="cpu"), sum=self._new_state(p, p, group))
            lr, decay, eps = map(float, self._scalars(group, float(state["step"].add_(1)), False))
            g = (-grad if group["maximize"] else grad) + p * decay
            squares = g.abs().square().mean(tuple(range(1, p.dim())))
            total = state["sum"].add_(squares, alpha=0.5 if p.is_complex() else 1)  # a mean over both parts
            p.sub_(g / (total.sqrt() + eps).view(-1, *[1] * (p.dim() - 1)), alpha=lr)
