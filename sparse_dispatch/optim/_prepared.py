"""The step of plain, dense parameters, with all that does not depend on their contents looked up.

As in Note [Prepared calls], a step that took the long way leaves a guard and a call of the kernel. Options,
gradients and state are read anew on each step, so users may change or replace any of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.ir.updates import PreparedUpdate, Rule, Scalar, Update
from sparse_dispatch.lowering.kernels.select import kernels_on
from sparse_dispatch.lowering.primitives.update_rows import prepare_update
from sparse_dispatch.lowering.torch_internals import add_to_each, guard_for, multiply_each, profiled_as

Scalars = list[Sequence[Scalar]]


def with_floats(group: dict[str, Any]) -> dict[str, Any]:
    group = {**group, "lr": float(group["lr"]), "weight_decay": float(group["weight_decay"])}
    if "betas" in group:
        group["betas"] = tuple(map(float, group["betas"]))
    return group


class Batch:
    """Parameters of one group that share a kernel."""

    def __init__(
        self,
        optimizer: Any,
        group: int,
        rule: Rule,
        names: Sequence[str],
        parameters: list[Tensor],
        call: PreparedUpdate,
    ) -> None:
        self._group, self._rule, self._names, self._parameters, self._call = (
            group,
            rule,
            names,
            parameters,
            call,
        )
        self._device, self._is_half = parameters[0].device, parameters[0].dtype in HALF
        self._kernels = kernels_on(self._device)
        self._length = len(parameters) * (2 + len(names))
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

    def arguments(self, optimizer: Any, scale: float) -> tuple["Batch", list[Tensor], Scalars] | None:
        """None if anything is no longer as it was prepared."""
        group, tensors = optimizer.param_groups[self._group], self._tensors(optimizer)
        if not self._guard(*tensors) or kernels_on(self._device) is not self._kernels:
            return None
        if self._is_half and group["stochastic_rounding"]:
            return None
        p, group = self._parameters[0], with_floats(group)
        state = optimizer.state[p] if self._names else {}
        steps = [step.item() + 1 for step in tensors[self._length :]] or [1.0] * len(self._parameters)
        by_step = {}
        for step in set(steps):
            rule, _, by_step[step] = optimizer._scalars(p, group, step, state, scale)
            if rule is not self._rule or step == 2**24:  # where a count needs float64
                return None
        return self, tensors, [by_step[step] for step in steps]

    def run(self, tensors: list[Tensor], scalars: Scalars, scale: float) -> None:
        with profiled_as("sparse_dispatch::update_rows"):
            self._call(tensors, scalars, None)
        written, stride = tensors[: self._length], 2 + len(self._names)
        del written[::stride]
        torch.autograd.graph.increment_version(written)
        if steps := tensors[self._length :]:
            with torch.inference_mode():  # in which the last step may have made them
                add_to_each(steps, torch.ones((), device="cpu"), alpha=1)
        if scale != 1:
            with torch.no_grad():
                multiply_each(tensors[: self._length : stride], scale)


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
        self, optimizer: Any, group: int, rule: Rule, names: Sequence[str], updates: dict[Tensor, Update]
    ) -> None:
        """Just after these updates have run."""
        if call := prepare_update(rule, list(updates.values())):
            self._batches.append(Batch(optimizer, group, rule, names, list(updates), call))
            self.others = {p: number for p, number in self.others.items() if p not in updates}

    def calls(self, optimizer: Any, scale: float) -> list[Any] | None:
        """The arguments of every batch, or None if the step must be prepared anew."""
        if _identities(optimizer.param_groups) != self._identities:
            return None
        calls = [batch.arguments(optimizer, scale) for batch in self._batches]
        return None if None in calls else calls
