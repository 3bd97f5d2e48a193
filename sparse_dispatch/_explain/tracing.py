"""Runs a function, and its backward, under a Recorder."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparse_dispatch._core import fallback
from sparse_dispatch._core.autograd import values_of
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._explain import dynamo, updates
from sparse_dispatch._explain.holdings import Holdings, plain_parts
from sparse_dispatch._explain.recorder import Recorder
from sparse_dispatch._explain.records import Kernel
from sparse_dispatch._explain.report import Report
from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.cost.formula import Cost, size_of
from sparse_dispatch.lowering.torch_internals import leaves, map_instances, without_torch_function


def _leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    found, seen = [], set()
    pending = [torch.autograd.graph.get_gradient_edge(y).node for y in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [following for following, _ in node.next_functions]  # type: ignore[misc]
    return found


def _gradients(result: Any, recorder: Recorder) -> list[tuple[Tensor, Tensor]]:
    """By `autograd.grad`, which touches no `.grad`, and keeps any graph that the caller has built."""
    with recorder.at_boundary():
        outputs = [y for y in leaves(result) if isinstance(y, Tensor) and y.requires_grad]
        if not outputs:
            raise ValueError("explain: backward was asked for, but no output requires a gradient")
        outputs = [values_of(wrap_tensor(y)) if is_sparse(y) else y for y in outputs]  # type: ignore[arg-type]
        seeds, inputs = [torch.ones_like(y) for y in outputs], _leaves_behind(outputs)
    grads = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
    return [(x, grad) for x, grad in zip(inputs, grads, strict=True) if grad is not None]


def _keyed(kernels: Sequence[Kernel]) -> Iterator[tuple[Any, Kernel]]:
    seen: dict[Any, int] = defaultdict(int)
    for kernel in kernels:
        seen[key := (kernel.phase, kernel.name, kernel.source)] += 1
        yield (key, seen[key]), kernel


@dataclass
class Job:
    f: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    backward: bool
    optimizer: Optimizer | None
    ranks: int
    fullgraph: bool
    grad_enabled: bool

    @staticmethod
    def of(
        f: Any, args: Any, kwargs: Any, backward: bool, optimizer: Any, ranks: Any, fullgraph: bool
    ) -> "Job":
        if not callable(f):
            raise TypeError(f"explain: needs a function or a module, not {type(f).__name__}")
        if optimizer is not None and not isinstance(optimizer, Optimizer):
            raise TypeError(f"explain: optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise NotImplementedError("explain: a step of LBFGS has no fixed cost; use backward=True instead")
        if ranks is not None and (type(ranks) is not int or ranks < 1):
            raise ValueError(f"explain: ranks must be a positive integer, not {ranks!r}")
        backward = backward or optimizer is not None or ranks is not None
        if isinstance(f := dynamo.uncompiled(f), nn.parallel.DistributedDataParallel):
            f, ranks = dynamo.uncompiled(f.module), ranks or f.process_group.size()
        return Job(
            f, args, kwargs, backward, optimizer, ranks or 1, fullgraph, backward or torch.is_grad_enabled()
        )

    def _arguments(self, on_meta: bool) -> Any:
        made: dict[int, Tensor] = {}

        def own(x: Tensor) -> Tensor:
            """Backward stops at the arguments, and they follow the weights to the meta device."""
            if x.grad_fn is None and (x.is_meta or not on_meta):
                return x
            copy = x.detach().to("meta") if on_meta else x.detach()
            return made.setdefault(id(x), copy.requires_grad_(x.requires_grad))

        return map_instances(Tensor, own, (self.args, self.kwargs))

    def _record(self, repeats: int) -> tuple[Recorder, list[list[Kernel]]]:
        """The kernels of a first run, and then those of each repeat."""
        on_meta = any(x.is_meta for _, x in Holdings(self.f, self.args, self.kwargs).tensors)
        args, kwargs = self._arguments(on_meta)
        held = Holdings(self.f, args, kwargs)
        devices = [x.device for _, x in held.tensors if x.device.type != "cpu"]
        recorder, runs = Recorder(devices[0] if devices else torch.device("cpu")), []
        for name, x in held.tensors:
            recorder.know(name, x)
        for group in self.optimizer.param_groups if self.optimizer else ():
            for p in group["params"]:
                recorder.know("parameter", p, is_parameter=True)
        with (
            fallback.listening(recorder.see_fallback),
            choices.listening(recorder.see_choice),
            torch.set_grad_enabled(self.grad_enabled),
            dynamo.compiled(self.f, held.modules, recorder, self.fullgraph) as compiled,
        ):
            for _ in range(1 + repeats):
                runs.append(kernels := list[Kernel]())
                recorder.kernels = kernels
                with (
                    recorder.keeper.keeping(held.modules, [x for _, x in held.tensors]),
                    dynamo.watching(recorder),
                ):
                    result = compiled(*args, **kwargs)
                    pairs = _gradients(result, recorder) if self.backward else []
        runs[-1] += self._after_backward(recorder, pairs, repeats)
        return recorder, runs

    def _after_backward(
        self, recorder: Recorder, pairs: Sequence[tuple[Tensor, Tensor]], repeats: int
    ) -> list[Kernel]:
        order = {id(p): n for n, p in enumerate(recorder.parameters.values())}
        pairs = sorted((pair for pair in pairs if id(pair[0]) in order), key=lambda pair: order[id(pair[0])])
        if self.ranks == 1 and self.optimizer is None:
            return []
        with torch.no_grad():
            gradients = [updates.gradient_of(recorder, *pair) for pair in pairs]
            kernels = [*updates.all_reduces(recorder, gradients, self.ranks)] if self.ranks > 1 else []
            if self.optimizer is not None:
                kernels += updates.steps(recorder, self.optimizer, gradients, repeats)
        return kernels

    def _measure(self, kernels: Sequence[Kernel], repeats: int) -> None:
        times: dict[Any, list[float]] = defaultdict(list)
        for run in self._record(repeats)[1][1:]:
            for key, kernel in _keyed(run):
                times[key] += [] if kernel.seconds is None else [kernel.seconds]
        for key, kernel in _keyed(kernels):
            kernel.seconds = statistics.median(times[key]) if times[key] else None

    def report(self) -> Report:
        recorder, (kernels,) = self._record(0)
        symbols = recorder.symbols
        for kernel in kernels:
            kernel.cost, kernel.seconds = Cost(*map(symbols.evaluate, kernel.symbolic)), None
        with without_torch_function():
            parts = [symbols.spec(part) for p in recorder.used.values() for part in plain_parts(p)]
        return Report(recorder, kernels, size_of(parts), self._measure)
