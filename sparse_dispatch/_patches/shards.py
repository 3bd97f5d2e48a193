"""Makes optimizers' state dicts and gradient clipping treat the shards of a table as one parameter.

Under FSDP2, clipping also meets those and sparse parameters beside DTensors, which torch refuses to mix.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._patches.manifest import SHARDED_NORMS, SHARDED_STATE
from sparse_dispatch._patches.patching import patch, wrapping
from sparse_dispatch.distributed._messages import Group
from sparse_dispatch.distributed._shards import SHARDINGS, Sharding, sharding_of
from sparse_dispatch.distributed._torch_internals import untraced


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


def _by_kind(tensors: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The DTensors, and the others."""
    tensors, kind = list(tensors), getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return [x for x in tensors if isinstance(x, kind)], [x for x in tensors if not isinstance(x, kind)]


def _total_norm(
    stock: Any, tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    """A shard counts with the norm of its whole table, or each rank would clip by another factor."""
    shardings = {id(x): sharding for p, sharding in SHARDINGS.items() for x in (p, p.grad)}
    tensors, order = [tensors] if isinstance(tensors, Tensor) else list(tensors), float(norm_type)

    def norms_of_shards(x: Tensor, group: Group) -> Tensor:
        norms = torch.zeros(group.size(), dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        if x.numel():
            norms[group.rank()] = torch.linalg.vector_norm(wrap_tensor(x.detach()), order, dtype=norms.dtype)
        dist.all_reduce(norms, group=group)
        return norms

    tensors = [norms_of_shards(x, shardings[id(x)].group) if id(x) in shardings else x for x in tensors]
    spread, whole = _by_kind(tensors)
    if not (spread and whole):
        return stock(tensors, norm_type, *args, **kwargs)
    norm = stock(spread, norm_type, *args, **kwargs)
    total = stock([norm.full_tensor(), *map(wrap_tensor, whole)], norm_type, *args, **kwargs)
    return type(norm).from_local(total, norm.device_mesh)  # a DTensor, as under FSDP2 alone


def _clip(stock: Any, parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kwargs: Any) -> None:
    spread, whole = _by_kind([parameters] if isinstance(parameters, Tensor) else parameters)
    if whole and _by_kind([total_norm])[0]:
        total_norm = total_norm.full_tensor()
    for alike in (spread, whole):
        stock(alike, max_norm, total_norm, *args, **kwargs)


def install() -> None:
    state: dict[str, Any] = {"state_dict": _save_optimizer, "load_state_dict": _load_optimizer}
    patch(SHARDED_STATE, lambda: wrapping(SHARDED_STATE, untraced, **state))
    norms: dict[str, Any] = {"get_total_norm": _total_norm, "clip_grads_with_norm_": _clip}
    patch(SHARDED_NORMS, lambda: wrapping(SHARDED_NORMS, untraced, **norms))
