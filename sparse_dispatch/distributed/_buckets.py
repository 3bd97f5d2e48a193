"""Averages sparse gradients during backward, several to a message.

Note [A group for sparse gradients]
Ranks must issue the collectives of a group in one order. DDP sends each dense bucket when it is ready, and a
rank that did not use a table learns so only when backward ends: the two cannot take turns in a fixed order.
And a sparse all-reduce waits for sizes before it sends, which would stall backward. So on gloo the buckets
go from a thread of their own, over a second group. NCCL can deadlock when two groups are used at once, so
on other backends they follow DDP's buckets over its group, when backward ends.
"""

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed._gradients import Gradients, set_gradient, summed_gradients
from sparse_dispatch.distributed._messages import Group, swap_numbers
from sparse_dispatch.distributed._torch_internals import after_backward, second_gloo_group
from sparse_dispatch.lowering.torch_internals import never_compiled

_FIRST_BUCKET_BYTES = 1 << 20  # as DDP's, so that something is sent early

_second_groups: collections.Counter[str] = collections.Counter()  # by the name of the first


def _weakly(method: Callable[..., None], *arguments: Any) -> Callable[[Tensor], None]:
    """A hook that lets its owner die with the DDP that holds it."""
    reference = weakref.WeakMethod(method)

    @never_compiled
    def hook(_: Tensor) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return hook


class Buckets:
    """`others` are DDP's own parameters. If it has none, `idle` stands in for them."""

    def __init__(
        self,
        parameters: Mapping[Tensor, str],
        others: Sequence[Tensor],
        idle: Tensor | None,
        bucket_bytes: int,
    ) -> None:
        self._parameters, self._names = list(parameters), list(parameters.values())
        self._idle, self._bucket_bytes = idle, bucket_bytes
        self._buckets = [list(range(len(parameters)))] if parameters else []
        self._order: list[int] = []  # in which gradients were ready in the first step
        self._first_group: Group = None
        self._thread = ThreadPoolExecutor(1, "sparse_dispatch")
        self._reset()
        places = [*enumerate(self._parameters), *((None, p) for p in others)]
        self.hooks = [p.register_post_accumulate_grad_hook(_weakly(self._on_gradient, i)) for i, p in places]

    def _reset(self) -> None:
        self._is_expected = self._end_is_watched = self._has_gradients = False
        self._ready: dict[int, None] = {}
        self._sent: list[Future[Gradients]] = []

    def _connect(self, group: Group) -> None:
        self._first_group, second = group, None
        if self._parameters and all(p.is_cpu for p in self._parameters):
            _second_groups[group.group_name] += 1
            second = second_gloo_group(group, f"sparse_dispatch/{_second_groups[group.group_name]}")
        self._group, self._has_second_group = second or group, second is not None

    def expect(self, outputs: Sequence[Tensor], group: Group, sends_early: bool, active: bool | None) -> None:
        """The next backward pass is to be averaged. Given `active`, over the ranks where that is true."""
        if group is not self._first_group:
            self._connect(group)
        self._reset()
        self._is_expected, self._active = True, active
        self._sends_early = sends_early and self._has_second_group and active is None
        for x in outputs:  # a parameter's hook may run in the nested pass of a checkpoint, which ends sooner
            if x.grad_fn is not None:
                x.register_hook(_weakly(self._watch_end))

    def _watch_end(self) -> None:
        if self._is_expected and not self._end_is_watched:
            self._end_is_watched = True
            after_backward(self._on_end)

    def _on_gradient(self, index: int | None) -> None:
        if not self._is_expected:
            return
        self._has_gradients = True
        self._watch_end()
        if index in self._ready and self._sends_early:
            raise RuntimeError(
                f"DistributedDataParallel: {self._names[index]} got its gradient twice in one backward pass; "
                "checkpoint with use_reentrant=False, or pass static_graph=True"
            )
        if index is not None:
            self._ready[index] = None
        while self._sends_early and len(self._sent) < len(self._buckets):
            if not all(i in self._ready for i in self._buckets[len(self._sent)]):
                break
            self._sent.append(
                self._thread.submit(self._task(self._buckets[len(self._sent)], self._group.size()))
            )

    def _task(self, bucket: Sequence[int], divisor: int, contributes: bool = True) -> Callable[[], Gradients]:
        parameters, group = [self._parameters[i] for i in bucket], self._group
        gradients = [p.grad if contributes else None for p in parameters]
        return lambda: summed_gradients(parameters, gradients, group, divisor)

    @never_compiled
    def _on_end(self) -> None:
        self._end_is_watched = False
        if self._has_gradients:  # not after `autograd.grad`
            if self._idle is not None:
                self._idle.backward(torch.zeros_like(self._idle))
            for p, gradient in zip(self._parameters, self.finish(), strict=True):
                set_gradient(p, gradient)

    def finish(self, contributes: bool = True) -> Gradients:
        """Sends what is left, and gives the average for each parameter."""
        try:
            results, divisor = [future.result() for future in self._sent], self._group.size()
            if self._active is not None and self._buckets:
                divisor = sum(flag for (flag,) in self._swap([self._active]))
            results += [
                self._task(bucket, divisor, contributes)() for bucket in self._buckets[len(results) :]
            ]
            averages = {
                i: average
                for bucket, sums in zip(self._buckets, results, strict=True)
                for i, average in zip(bucket, sums, strict=True)
            }
            if self._has_second_group and len(averages) > 1:
                self._rearrange(averages)
            return [averages[i] for i in range(len(averages))]
        finally:
            self._reset()

    def _swap(self, numbers: Sequence[int]) -> list[list[int]]:
        return swap_numbers([numbers] * self._group.size(), self._group, self._parameters[0].device)

    def _rearrange(self, averages: Mapping[int, Tensor | None]) -> None:
        """By the sizes of this step's averages, which every rank knows."""
        self._order = self._order or self._swap(list(dict.fromkeys([*self._ready, *averages])))[0]
        self._buckets, room = [[]], min(_FIRST_BUCKET_BYTES, self._bucket_bytes)
        for i in self._order:
            if room <= 0 and self._buckets[-1]:
                self._buckets.append([])
                room = self._bucket_bytes
            self._buckets[-1].append(i)
            if (x := averages[i]) is not None:
                room -= (x._stored if isinstance(x, SparseTensor) else x).nbytes
