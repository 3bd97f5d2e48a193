"""The step of plain, dense parameters, with all that does not depend on their contents looked up.

As in Note [Prepared calls], a step that took the long way leaves a guard and a call of the kernel. Options,
gradients and state are read anew on each step, so users may change or replace any of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.ir.updates import PreparedUpdate, Update
from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_triton
from sparse_dispatch.lowering.primitives.update_rows import prepare_update
from sparse_dispatch.lowering.torch_internals import guard_for, multiply_each, profiled_as
from sparse_dispatch.optim import _numbers
from sparse_dispatch.optim._numbers import Scalars, Scaling, needs_device


class Batch:
    """Parameters of one group that share a kernel. For `on_device`, see Note [Numbers on the device]."""

    def __init__(
        self, optimizer: Any, group: int, on_device: bool, parameters: list[Tensor], call: PreparedUpdate
    ) -> None:
        p = parameters[0]
        self._group, self._on_device, self._parameters, self._call = group, on_device, parameters, call
        self._rule, self._names = optimizer._rule(p, optimizer.param_groups[group])
        self._device, self._is_half = p.device, p.dtype in HALF
        self._kernels, self._is_on_gpu = kernels_on(p.device), runs_triton(p.device)
        self._length = len(parameters) * (2 + len(self._names))
        self._guard = guard_for(*self._tensors(optimizer))

    def _tensors(self, optimizer: Any) -> list[Any]:
        """Those of the call, and then the counts of steps."""
        tensors, steps, names = list[Any](), [], self._names
        for p in self._parameters:
            tensors += p.grad, p
            if names:
                state = optimizer.state.get(p, {})
                tensors += map(state.get, names)
                steps.append(state.get("step"))
        return tensors + steps if optimizer._counts_steps else tensors

    def arguments(
        self, optimizer: Any, scaling: Scaling
    ) -> tuple["Batch", list[Tensor], Scalars, Scaling] | None:
        """None if anything is no longer as it was prepared."""
        group, tensors, device = optimizer.param_groups[self._group], self._tensors(optimizer), self._device
        if (
            not self._guard(*tensors)
            or kernels_on(device) is not self._kernels
            or optimizer._rule(self._parameters[0], group)[0] is not self._rule
            or (self._is_half and group["stochastic_rounding"])
        ):
            return None
        counts, zeros = tensors[self._length :], [0] * len(self._parameters)
        if self._on_device:
            scaling = scaling.to(device)
            scalars = _numbers.on_device(optimizer, group, counts or zeros, False, scaling.scale, device)
            return self, tensors, scalars, scaling
        if self._is_on_gpu and (needs_device(group, scaling, device) or streams.is_capturing(device)):
            return None
        taken = [count.item() for count in counts] if counts else zeros
        if 2**24 - 1 in taken:  # from here a count needs float64
            return None
        return self, tensors, _numbers.on_host(optimizer, group, taken, False, scaling.scale), scaling

    def run(self, tensors: list[Tensor], scalars: Scalars, scaling: Scaling) -> None:
        with profiled_as("sparse_dispatch::update_rows"):
            self._call(tensors, scalars, scaling.skip)
        written, stride = tensors[: self._length], 2 + len(self._names)
        del written[::stride]
        torch.autograd.graph.increment_version(written)
        if counts := tensors[self._length :]:
            _numbers.count_step(counts, scaling.skip)
        if scaling.scales:
            scale = scaling.scale
            with torch.no_grad():  # one launch needs one dtype
                multiply_each(
                    tensors[: self._length : stride],
                    scale.to(tensors[0].dtype) if isinstance(scale, Tensor) else scale,
                )


def _identities(groups: Sequence[dict[str, Any]]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]


class PreparedStep:
    """`others` has the number of the group of each parameter that is in no batch."""

    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._identities, self._batches = _identities(groups), list[Batch]()
        self.others: dict[Tensor, int] = {}
        for number, group in enumerate(groups):
            for p in group["params"]:
                self.others.setdefault(p, number)

    def add(
        self, optimizer: Any, group: int, device: torch.device | None, updates: dict[Tensor, Update]
    ) -> None:
        """Just after these updates have run."""
        rule, _ = optimizer._rule(next(iter(updates)), optimizer.param_groups[group])
        if call := prepare_update(rule, list(updates.values())):
            self._batches.append(Batch(optimizer, group, device is not None, list(updates), call))
            self.others = {p: number for p, number in self.others.items() if p not in updates}

    def calls(self, optimizer: Any, scaling: Scaling) -> list[Any] | None:
        """The arguments of every batch, or None if the step must be prepared anew."""
        if _identities(optimizer.param_groups) != self._identities:
            return None
        calls = [batch.arguments(optimizer, scaling) for batch in self._batches]
        return None if None in calls else calls
