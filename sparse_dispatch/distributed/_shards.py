"""Parameters that are one rank's rows of a table.

A shard is a plain parameter, so that lookups and optimizers run on it as on any table. It becomes a DTensor
only in state dicts, where `torch.distributed.checkpoint` must know its place; so does its optimizer state.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparse_dispatch._layout import is_sparse
from sparse_dispatch._native import wrap_tensor
from sparse_dispatch.distributed._messages import Group
from sparse_dispatch.distributed._torch_internals import intercept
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


_shards: Any = WeakIdKeyDictionary()  # the sharding of each parameter that has one


def sharding_of(p: Tensor) -> Sharding | None:
    sharding: Sharding | None = _shards.get(p)
    return sharding


def mark(p: Tensor, sharding: Sharding) -> None:
    _install()
    _shards[p] = sharding


def _converted(optimizer: Any, saved: Any, convert: Callable[[Sharding, str, Tensor], Tensor]) -> Any:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not any(map(sharding_of, parameters)):
        return saved
    keys, states = [key for group in saved["param_groups"] for key in group["params"]], dict(saved["state"])
    for key, p in zip(keys, parameters, strict=False):
        if (sharding := sharding_of(p)) and key in states:
            states[key] = {
                name: convert(sharding, name, x) if isinstance(x, Tensor) and x.dim() else x
                for name, x in states[key].items()
            }
    return {**saved, "state": states}


def _save_optimizer(stock: Any, optimizer: Any) -> Any:
    def whole(sharding: Sharding, name: str, x: Tensor) -> Tensor:
        if len(x) != len(sharding.own_rows):
            raise NotImplementedError(
                f"state_dict: the state {name!r} of a sharded table is not kept by rows"
            )
        return sharding.whole(wrap_tensor(x).to_dense() if is_sparse(x) else x)  # stock SGD's momentum

    return _converted(optimizer, stock(optimizer), whole)


def _load_optimizer(stock: Any, optimizer: Any, state_dict: Any) -> Any:
    def shard(sharding: Sharding, name: str, x: Tensor) -> Tensor:
        return sharding.shard(f"load_state_dict: the state {name!r}", x)

    return stock(optimizer, _converted(optimizer, state_dict, shard))


def _total_norm(
    stock: Any, tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    """A shard counts with the norm of its whole table, or each rank would clip by another factor."""
    shardings = {id(x): sharding for p, sharding in _shards.items() for x in (p, p.grad)}
    tensors, order = [tensors] if isinstance(tensors, Tensor) else list(tensors), float(norm_type)

    def norms_of_shards(x: Tensor, group: Group) -> Tensor:
        norms = torch.zeros(group.size(), dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        if x.numel():
            norms[group.rank()] = torch.linalg.vector_norm(wrap_tensor(x.detach()), order, dtype=norms.dtype)
        dist.all_reduce(norms, group=group)
        return norms

    tensors = [norms_of_shards(x, shardings[id(x)].group) if id(x) in shardings else x for x in tensors]
    return stock(tensors, norm_type, *args, **kwargs)


@functools.cache
def _install() -> None:
    intercept(save_optimizer=_save_optimizer, load_optimizer=_load_optimizer, total_norm=_total_norm)
