"""Fetching rows from the ranks that own them, and returning their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch.distributed._messages import Group, agree
from sparse_dispatch.lowering.dtypes import index_dtype


class Route(NamedTuple):
    """How many rows go to each rank, and come from each."""

    group: Group
    sent: list[int]
    received: list[int]

    def backward(self) -> "Route":
        return Route(self.group, self.received, self.sent)

    def carry(self, rows: Tensor) -> Tensor:
        arrived = rows.new_empty((sum(self.received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows.contiguous(), self.received, self.sent, self.group)
        return arrived


def request(
    name: str, claim: str | Exception, wanted: Tensor, bounds: Sequence[int], group: Group
) -> tuple[Tensor, Route]:
    """Asks for sorted, distinct rows. Gives those of its own that this rank must send, and their route."""
    counts = torch.searchsorted(wanted, torch.tensor(bounds, device=wanted.device)).diff().tolist()
    asked = [count for (count,) in agree(name, claim, [[count] for count in counts], group, wanted.device)]
    route = Route(group, asked, counts)
    return route.backward().carry(wanted.to(index_dtype(bounds[-1]))) - bounds[group.rank()], route


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, divisor: int) -> Tensor:
        ctx.route, ctx.divisor = route, divisor
        return route.carry(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # Taking some of the fetched rows may give them a sparse gradient.
        returned = deliver(wrap_tensor(grad).to_dense(), ctx.route.backward())
        return returned if ctx.divisor == 1 else returned / ctx.divisor, None, None


def deliver(rows: Tensor, route: Route, gradient_divisor: int = 1) -> Tensor:
    """Differentiable, if every rank runs backward through it."""
    arrived: Tensor = _Deliver.apply(rows, route, gradient_divisor)
    return arrived
