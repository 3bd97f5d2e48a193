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

T = TypeVar("T")
Group = Any  # a ProcessGroup, which a torch built without torch.distributed lacks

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


def _views(buffer: Tensor, messages: Sequence[Sequence[Part]]) -> list[list[Tensor]]:
    """Of the parts of consecutive messages. Each costs one operator, which counts when messages are short."""
    typed = {dtype: buffer.view(dtype) for dtype in {part.dtype for parts in messages for part in parts}}
    start, views = 0, list[list[Tensor]]()
    for parts in messages:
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


def swap_numbers(numbers: Sequence[Sequence[int]], group: Group, device: torch.device) -> list[list[int]]:
    """Sends equally many to each rank."""
    sent = torch.tensor(numbers, dtype=torch.int64, device=device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.tolist()


def _texts(text: str, group: Group, device: torch.device) -> list[str]:
    mine, ranks = torch.tensor(list(text.encode()), dtype=torch.uint8, device=device), group.size()
    parts = [[Part(tuple(size), torch.uint8)] for size in swap_numbers([[len(mine)]] * ranks, group, device)]
    return [bytes(x.tolist()).decode() for (x,) in exchange([[mine]] * ranks, parts, group, device).result()]


def agree(
    name: str, claim: str | Exception, numbers: Sequence[Sequence[int]], group: Group, device: torch.device
) -> list[list[int]]:
    """`swap_numbers`, if all ranks make the same claim and none has an error; see Note [Headers]."""
    text = claim if isinstance(claim, str) else f"bad input ({claim})"
    digest = int.from_bytes(hashlib.blake2b((name + text).encode(), digest_size=8).digest(), signed=True)
    headers = swap_numbers([[digest, *row] for row in numbers], group, device)
    texts = _texts(text, group, device) if any(header[0] != digest for header in headers) else []
    if isinstance(claim, Exception):
        raise claim
    if texts:
        kinds = "; ".join(f"rank {texts.index(other)} has {other}" for other in dict.fromkeys(texts))
        raise OperandError(f"{name}: the ranks disagree: {kinds}")
    return [header[1:] for header in headers]


def require_agreement(name: str, claim: str | Exception, group: Group, device: torch.device) -> None:
    agree(name, claim, [()] * group.size(), group, device)
