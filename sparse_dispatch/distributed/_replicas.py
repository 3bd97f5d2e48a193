"""Sparse parameters inside a module that FSDP2 shards. Every rank keeps them whole, as under DDP."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch.distributed import _torch_internals as internals
from sparse_dispatch.distributed._collectives import broadcast
from sparse_dispatch.distributed._gradients import set_gradient, summed_gradients
from sparse_dispatch.distributed._messages import Group
from sparse_dispatch.lowering.torch_internals import current_backward_pass, leaves, tensor_slots


class Replicas:
    """Those of one call of `fully_shard`. `groups` has one for each dimension of its mesh.

    They are known by their module and name, as loading may replace them. Where FSDP would compute in another
    dtype or divide by another number, a copy that does so stands in for each during forward and backward.
    """

    def __init__(
        self,
        state: Any,
        slots: list[tuple[nn.Module, str]],
        groups: Sequence[Group],
        dtype: torch.dtype | None,
    ) -> None:
        self._state, self._slots, self.groups, self._dtype = state, slots, tuple(groups), dtype
        self._are_alike = False
        self._replaced: list[Tensor] = []

    def _held(self) -> list[Tensor]:
        return [tensor_slots(module)[0][name] for module, name in self._slots]

    def _hold(self, tensors: Sequence[Tensor]) -> None:
        for (module, name), x in zip(self._slots, tensors, strict=True):
            dict.__setitem__(tensor_slots(module)[0], name, x)  # a wrapped module would adopt it

    def _lend(self, copies: Sequence[Tensor], *_: Any) -> None:
        self._replaced = self._replaced or self._held()
        self._hold(copies)

    def take_back(self) -> None:
        if self._replaced:
            self._hold(self._replaced)
            self._replaced = []

    def _copy(self, p: Tensor, scale: float) -> Tensor:
        copy = p.to(self._dtype if self._dtype and p.is_floating_point() else p.dtype, copy=scale != 1)
        if scale != 1 and copy.requires_grad:
            copy.register_hook(lambda gradient: gradient * scale)
        return copy

    @internals.outside_graphs
    def before_forward(self, *_: Any) -> None:
        if not self._are_alike:  # FSDP's own shards need no equal seeds either
            with torch.inference_mode(False):
                for group in self.groups:
                    for p in dict.fromkeys(self._held()):
                        broadcast(p, group=group, group_src=0)
            self._are_alike = True
        divisor = internals.fsdp_setting(self._state, "gradient_divide_factor")
        scale = torch.Size(group.size() for group in self.groups).numel() / divisor if divisor else 1
        if (self._dtype or scale != 1) and not self._replaced:
            self._lend([self._copy(p, scale) for p in self._held()])

    @internals.outside_graphs
    def after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not self._replaced or current_backward_pass() >= 0:
            return
        lend_again = functools.partial(self._lend, self._held())  # a checkpointed region will run again
        self.take_back()
        for x in leaves(output):
            if isinstance(x, Tensor) and x.grad_fn is not None:
                x.register_hook(lend_again)

    def to_average(self) -> list[Tensor]:
        if internals.fsdp_setting(self._state, "reduce_grads") is False:
            return []
        return [p for p in self._held() if p.requires_grad]


def finish_backward(replicas: Sequence[Replicas]) -> None:
    """Averages their gradients, in shared messages."""
    by_mesh: dict[tuple[Group, ...], dict[Tensor, None]] = {}
    for x in replicas:
        x.take_back()
        by_mesh.setdefault(x.groups, {}).update(dict.fromkeys(x.to_average()))
    for groups, distinct in by_mesh.items():
        parameters, gradients = list(distinct), [p.grad for p in distinct]
        for group in groups:
            gradients = summed_gradients(parameters, gradients, group, group.size())
        for p, gradient in zip(parameters, gradients, strict=True):
            set_gradient(p, gradient)
