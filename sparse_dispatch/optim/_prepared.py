"""The step of plain parameters, with all that does not depend on their contents looked up.

As in Note [Prepared calls], a step that took the long way leaves a guard and a call of the kernel. Options,
gradients and state are read anew on each step, so users may change or replace any of them.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.table_gradient import unread_spans
from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.ir.updates import PreparedUpdate, Scalar, Update
from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.select import kernels_on, runs_triton
from sparse_dispatch.lowering.kernels.spans import SpanUpdates
from sparse_dispatch.lowering.primitives.update_rows import prepare_update, takes_spans
from sparse_dispatch.lowering.torch_internals import guard_for, multiply_each, profiled_as
from sparse_dispatch.optim import _numbers
from sparse_dispatch.optim._numbers import Scalars, Scaling, needs_device
from sparse_dispatch.optim._targets import spans_of

_CELLS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_NO_STATE: dict[str, Any] = {}


class Batch:
    """Parameters of one group that share a kernel. For `on_device`, see Note [Numbers on the device]."""

    def __init__(self, optimizer: Any, group: int, on_device: bool, parameters: list[Tensor]) -> None:
        p = parameters[0]
        self._group, self._on_device, self._parameters = group, on_device, parameters
        self._rule, self._names = optimizer._rule(p, optimizer.param_groups[group])
        self._device, self._is_half = p.device, p.dtype in HALF
        self._kernels, self._is_on_gpu = kernels_on(p.device), runs_triton(p.device)
        self._cells: tuple[list[int], list[Any]] = [], []
        self._guard = guard_for(*chain.from_iterable(self._tensors(optimizer)))

    def _tensors(self, optimizer: Any) -> tuple[list[Any], list[Any]]:
        """Each parameter followed by its state, and the counts of steps."""
        if not self._names:
            return self._parameters, []
        states = list(map(optimizer.state.get, self._parameters, repeat(_NO_STATE)))
        columns = [[state.get(name) for state in states] for name in self._names]
        counts = [state.get("step") for state in states] if optimizer._counts_steps else []
        return list(chain.from_iterable(zip(self._parameters, *columns, strict=True))), counts

    def _cells_of(self, counts: list[Tensor]) -> list[Any]:
        """Their very memory. An operator for each count would take as long as the update of a small table."""
        if (addresses := list(map(Tensor.data_ptr, counts))) != (known := self._cells)[0]:
            cells = [_CELLS[x.dtype].from_address(at) for x, at in zip(counts, addresses, strict=True)]
            known = self._cells = addresses, cells
        return known[1]

    def _bound(self, grads: list[Any], tables: list[Tensor]) -> Callable[[Scalars, Any], None] | None:
        """The update, which takes the scalars and whether to skip. None if the gradients do not suit."""
        raise NotImplementedError

    def step(self, optimizer: Any, scaling: Scaling) -> Callable[[], None] | None:
        """What takes it. None if anything is no longer as it was prepared."""
        group, device = optimizer.param_groups[self._group], self._device
        tables, counts = self._tensors(optimizer)
        if (
            not self._guard(*tables, *counts)
            or kernels_on(device) is not self._kernels
            or optimizer._rule(self._parameters[0], group)[0] is not self._rule
            or (self._is_half and group["stochastic_rounding"])
        ):
            return None
        grads = [p.grad for p in self._parameters]
        if not all(are_there := [grad is not None for grad in grads]):
            stride = 1 + len(self._names)
            tables = [x for i, x in enumerate(tables) if are_there[i // stride]]
            grads, counts = list(compress(grads, are_there)), list(compress(counts, are_there))
        if not grads:
            return lambda: None
        if (update := self._bound(grads, tables)) is None:
            return None
        cells = [] if self._on_device else self._cells_of(counts)
        if self._on_device:
            scaling, taken = scaling.to(device), counts or [0] * len(grads)
            scalars = _numbers.on_device(optimizer, group, taken, False, scaling.scale, device)
        elif self._is_on_gpu and (needs_device(group, scaling, device) or streams.is_capturing(device)):
            return None
        elif 2**24 - 1 in (taken := [cell.value for cell in cells] or [0] * len(grads)):
            return None  # from here a count needs float64
        else:
            scalars = _numbers.on_host(optimizer, group, taken, False, scaling.scale)

        def run() -> None:
            with profiled_as("sparse_dispatch::update_rows"):
                update(scalars, scaling.skip)
            torch.autograd.graph.increment_version(tables)
            if counts and self._on_device:
                _numbers.count_step(counts, scaling.skip)
            for cell in cells:
                cell.value += 1
            if scaling.scales:
                with torch.no_grad():
                    self._unscale(grads, scaling.scale)

        return run

    def _unscale(self, grads: list[Any], scale: Scalar) -> None:
        for grad in grads:
            grad.mul_(scale)


class _DenseBatch(Batch):
    def __init__(
        self, optimizer: Any, group: int, on_device: bool, parameters: list[Tensor], call: PreparedUpdate
    ) -> None:
        super().__init__(optimizer, group, on_device, parameters)
        self._call, self._gradient_guard = call, guard_for(*(p.grad for p in parameters))  # type: ignore[arg-type]

    def _bound(self, grads: list[Any], tables: list[Tensor]) -> Callable[[Scalars, Any], None] | None:
        if len(grads) != len(self._parameters) or not self._gradient_guard(*grads):
            return None
        rows = zip(grads, *[iter(tables)] * (1 + len(self._names)), strict=True)
        return functools.partial(self._call, list(chain.from_iterable(rows)))

    def _unscale(self, grads: list[Any], scale: Scalar) -> None:
        multiply_each(
            grads, scale.to(grads[0].dtype) if isinstance(scale, Tensor) else scale
        )  # for one launch


class _TableBatch(Batch):
    """Of tables with sparse gradients. They may differ in their sizes, and any may miss a step."""

    def _bound(self, grads: list[Any], tables: list[Tensor]) -> Callable[[Scalars, Any], None] | None:
        spans: Any = unread_spans(grads)
        if spans is None and None in (spans := [spans_of(grad, self._is_on_gpu) for grad in grads]):
            return None
        return lambda scalars, skip: self._kernels.update_spans(
            self._rule, SpanUpdates(spans, tables, scalars, skip)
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
        """Just after these updates have run. All are dense, or none."""
        (p, first), arguments = (
            next(iter(updates.items())),
            (optimizer, group, device is not None, list(updates)),
        )
        rule, _ = optimizer._rule(p, optimizer.param_groups[group])
        if first.terms.ids is not None and takes_spans(first):
            self._batches.append(_TableBatch(*arguments))
        elif first.terms.ids is None and (call := prepare_update(rule, list(updates.values()))):
            self._batches.append(_DenseBatch(*arguments, call))
        else:
            return
        self.others = {p: number for p, number in self.others.items() if p not in updates}

    def steps(self, optimizer: Any, scaling: Scaling) -> list[Any] | None:
        """That of every batch, or None if the step must be prepared anew."""
        if _identities(optimizer.param_groups) != self._identities:
            return None
        steps = [batch.step(optimizer, scaling) for batch in self._batches]
        return None if None in steps else steps
