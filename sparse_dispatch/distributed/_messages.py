"""Messages of any size, over dense collectives.

Note [Headers]
A backend hangs or aborts when ranks disagree on the size of a message. So each operation starts with a header
of fixed size, which carries the sizes to come and a digest of what the ranks must agree on. A rank whose own
input is bad still sends one, so that all raise together and the group stays usable.
"""

import hashlib
import math
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_dispatch.distributed._buffers import message_buffer
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.select import runs_triton

T = TypeVar("T")
Group = Any  # a ProcessGroup, which a torch built without torch.distributed lacks

# Numbers that only the device knows, each list with the place that it takes in the numbers for every rank.
Unread = Sequence[tuple[int, Tensor]]

# What bad input raises.
INPUT_ERRORS = (ValueError, TypeError, NotImplementedError)

_ALIGNMENT = 16


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded(self) -> int:
        return -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


class Transfer(Generic[T]):
    """Messages under way, and what is to be made of them. It has the methods of torch's `Work`."""

    def __init__(self, works: Sequence[Any], finish: Callable[[], T]) -> None:
        self.works, self._finish, self._lock = list(works), finish, threading.Lock()
        self._outcome: list[T] = []

    def result(self) -> T:
        with self._lock, torch.no_grad():  # a future's callback runs in another thread
            if not self._outcome:
                for work in self.works:
                    work.wait()
                self._outcome.append(self._finish())
        return self._outcome[0]

    def then(self, convert: Callable[[T], Any]) -> "Transfer[Any]":
        return Transfer(self.works, lambda: convert(self.result()))

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self.works if timeout else ():
            work.wait(timeout)
        self.result()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self.works) and self.wait()

    def get_future(self) -> torch.futures.Future[T]:
        arrived: Any = torch.futures.collect_all([work.get_future() for work in self.works])
        return arrived.then(lambda _: self.result())  # type: ignore[no-any-return]


def _views(buffer: Tensor, messages: Sequence[Sequence[Part]], stride: int = 0) -> list[list[Tensor]]:
    """Of the parts of messages that are consecutive, or a `stride` apart. Each costs just one operator."""
    typed = {dtype: buffer.view(dtype) for dtype in {part.dtype for parts in messages for part in parts}}
    start, views = 0, list[list[Tensor]]()
    for parts in messages:
        start = len(views) * stride or start
        views.append([])
        for part in parts:
            strides = [math.prod(part.shape[dim + 1 :]) for dim in range(len(part.shape))]
            views[-1].append(typed[part.dtype].as_strided(part.shape, strides, start // part.dtype.itemsize))
            start += part.padded
    return views


def exchange(
    outgoing: Sequence[Sequence[Tensor]],
    incoming: Sequence[Sequence[Part]],
    group: Group,
    device: torch.device,
) -> Transfer[list[list[Tensor]]]:
    """Sends some tensors to each rank, all in one collective. What arrives is views of one buffer."""
    me = group.rank()
    sent = [[Part(x.shape, x.dtype) for x in tensors if rank != me] for rank, tensors in enumerate(outgoing)]
    expected = [() if rank == me else parts for rank, parts in enumerate(incoming)]
    # What this rank has for itself needs no copy of its own, if another rank gets the same.
    twin = next((rank for rank, x in enumerate(outgoing) if rank != me and x is outgoing[me]), None)
    messages = [*sent, *expected, incoming[me] if twin is None else ()]
    sizes, ranks = [sum(part.padded for part in parts) for parts in messages], len(sent)
    buffer = message_buffer(sum(sizes), device)
    *views, kept = _views(buffer, messages)
    for slots, tensors in zip([*views[:ranks], kept], [*outgoing, outgoing[me]], strict=True):
        for slot, x in zip(slots, tensors, strict=False):
            slot.copy_(x)
    leaving, arriving = sizes[:ranks], sizes[ranks:-1]
    outbox, inbox, _ = buffer.split_with_sizes([sum(leaving), sum(arriving), sizes[-1]])
    work = dist.all_to_all_single(inbox, outbox, arriving, leaving, group, async_op=True)
    received = views[ranks:]
    received[me] = kept if twin is None else views[twin]
    return Transfer([work], lambda: received)


def gather(
    tensors: Sequence[Tensor], incoming: Sequence[Sequence[Part]], group: Group, device: torch.device
) -> Transfer[list[list[Tensor]]]:
    """`exchange`, where each rank sends the same to all. A GPU then holds it once, not once for each rank."""
    me, ranks = group.rank(), group.size()
    if device.type == "cpu" and not runs_triton(device):  # gloo's all-gather takes a round for each rank
        return exchange([tensors] * ranks, incoming, group, device)
    sizes = [sum(part.padded for part in parts) for parts in incoming]
    # An all-gather needs equal sizes. Where padding would add half as much again, each rank broadcasts.
    stride = max(sizes) if 2 * ranks * max(sizes) <= 3 * sum(sizes) else 0
    buffer = message_buffer(ranks * stride or sum(sizes), device)
    views, messages = _views(buffer, incoming, stride), buffer.split([stride] * ranks if stride else sizes)
    for slot, x in zip(views[me], tensors, strict=True):
        slot.copy_(x)
    if stride:
        return Transfer([_all_gather(buffer, messages[me], group, async_op=True)], lambda: views)
    senders = [rank for rank in range(ranks) if sizes[rank]]
    works = [dist.broadcast(messages[rank], group=group, async_op=True, group_src=rank) for rank in senders]
    return Transfer(works, lambda: views)


def _all_gather(*args: Any, **kwargs: Any) -> Any:
    """It has two names, by the version of torch."""
    return (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(*args, **kwargs)


def swap_numbers(
    numbers: Sequence[Sequence[int]], group: Group, device: torch.device, unread: Unread = ()
) -> list[list[int]]:
    """Sends equally many to each rank. The host waits here, and learns its own `unread` ones too."""
    sent = torch.tensor(numbers, dtype=torch.int64, device=device)
    for start, x in unread:
        sent[:, start : start + x.numel()] = x
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.tolist()


def _texts(text: str, group: Group, device: torch.device) -> list[str]:
    mine, ranks = torch.tensor(list(text.encode()), dtype=torch.uint8, device=device), group.size()
    parts = [[Part(tuple(size), torch.uint8)] for size in swap_numbers([[len(mine)]] * ranks, group, device)]
    return [bytes(x.tolist()).decode() for (x,) in gather([mine], parts, group, device).result()]


def agree(
    name: str,
    claim: str | Exception,
    numbers: Sequence[Sequence[int]],
    group: Group,
    device: torch.device,
    unread: Unread = (),
) -> list[list[int]]:
    """`swap_numbers`, if all ranks make the same claim and none has an error; see Note [Headers]."""
    text = claim if isinstance(claim, str) else f"bad input ({claim})"
    digest = int.from_bytes(hashlib.blake2b((name + text).encode(), digest_size=8).digest(), signed=True)
    headers = swap_numbers(
        [[digest, *row] for row in numbers], group, device, [(at + 1, x) for at, x in unread]
    )
    texts = _texts(text, group, device) if any(header[0] != digest for header in headers) else []
    if isinstance(claim, Exception):
        raise claim
    if texts:
        kinds = "; ".join(f"rank {texts.index(other)} has {other}" for other in dict.fromkeys(texts))
        raise OperandError(f"{name}: the ranks disagree: {kinds}")
    return [header[1:] for header in headers]


def require_agreement(name: str, claim: str | Exception, group: Group, device: torch.device) -> None:
    agree(name, claim, [()] * group.size(), group, device)
