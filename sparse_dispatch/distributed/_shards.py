"""Parameters that are one rank's rows of a table.

A shard is a plain parameter, so that lookups and optimizers run on it as on any table. It becomes a DTensor
only in state dicts, where `torch.distributed.checkpoint` must know its place; so does its optimizer state.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparse_dispatch._core.activation import first_shard
from sparse_dispatch.distributed._messages import Group
from sparse_dispatch.lowering.errors import OperandError


def even_bounds(rows: int, ranks: int) -> list[int]:
    """Rank r has the rows from bounds[r] to bounds[r + 1], as under DTensor's Shard(0)."""
    return [min(rank * -(-rows // ranks), rows) for rank in range(ranks + 1)]


def group_of(name: str, mesh: Any) -> Group:
    if getattr(mesh, "ndim", None) != 1:
        raise OperandError(f"{name}: needs a DeviceMesh of one dimension, not {mesh}")
    return mesh.get_group()


class Sharding(NamedTuple):
    mesh: Any
    rows: int  # of the whole

    @property
    def group(self) -> Group:
        return self.mesh.get_group()

    @property
    def bounds(self) -> list[int]:
        return even_bounds(self.rows, self.mesh.size())

    @property
    def own_rows(self) -> range:
        rank = self.mesh.get_local_rank()
        return range(*self.bounds[rank : rank + 2])

    def whole(self, shard: Tensor) -> Tensor:
        """A DTensor that shares memory with the shard."""
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        shape = torch.Size((self.rows, *shard.shape[1:]))
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(shard, self.mesh, [Shard(0)], shape=shape, stride=strides)

    def shard(self, name: str, whole: Tensor) -> Tensor:
        """This rank's rows of a DTensor or of a plain tensor."""
        from torch.distributed.tensor import DTensor, Shard

        if whole.shape[:1] != (self.rows,):
            raise OperandError(
                f"{name} has shape {tuple(whole.shape)}, but there are {self.rows} rows in all"
            )
        if isinstance(whole, DTensor):
            return whole.redistribute(self.mesh, [Shard(0)]).to_local()
        rows = self.own_rows
        return whole[rows.start : rows.stop].clone()  # a view would keep the whole alive


SHARDINGS: Any = WeakIdKeyDictionary()  # of each parameter that has one


def sharding_of(p: Tensor) -> Sharding | None:
    sharding: Sharding | None = SHARDINGS.get(p)
    return sharding


def mark(p: Tensor, sharding: Sharding) -> None:
    first_shard()
    SHARDINGS[p] = sharding
