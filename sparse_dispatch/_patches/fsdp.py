"""Makes FSDP2's `fully_shard` take models with sparse gradients, sparse parameters and sharded tables.

It shards a table as any matrix, so the table's gradient is made dense. The other two are kept from it: sparse
parameters become `Replicas`, and a sharded table is split already.
"""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from sparse_dispatch._core.activation import first_shard
from sparse_dispatch._core.fallback import Fallback, announce
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._patches.after_import import after_import
from sparse_dispatch._patches.manifest import FLAT_FSDP, FSDP
from sparse_dispatch._patches.patching import Edit, calling, located, patch, swapping_code, wrapping
from sparse_dispatch.distributed import _torch_internals as internals
from sparse_dispatch.distributed._replicas import Replicas, finish_backward
from sparse_dispatch.distributed._tables import ShardedTable

_NAME = "fully_shard"
_WHOLE_TABLE = "a dense gradient for each table; ShardedEmbeddingBag sends only the rows that are looked up"

_replicas: weakref.WeakKeyDictionary[Any, weakref.ref[Replicas]] = weakref.WeakKeyDictionary()  # by state


def _managed(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Without those that an earlier call has taken."""
    for module in modules:
        if internals.fsdp_state(module) is None:
            yield module
            yield from _managed(module.children())


def _data_parallel(mesh: Any, dims: Any) -> tuple[list[Any], list[int]]:
    """A group for each dimension of the mesh that splits the batch, and all of their ranks."""
    if mesh is None:
        return [dist.group.WORLD], list(range(dist.get_world_size()))
    if dims is not None:
        mesh = mesh[tuple(x for x in mesh.mesh_dim_names if x in (*dims.replicate_names, *dims.shard_names))]
    return mesh.get_all_groups(), sorted(mesh.mesh.flatten().tolist())


def _check(tables: list[ShardedTable], kept: Sequence[Tensor], ranks: list[int], mesh: Any) -> None:
    for table in tables:
        if (owners := sorted(dist.get_process_group_ranks(table.mesh.get_group()))) != ranks:
            raise NotImplementedError(
                f"{_NAME}: a table is sharded over the ranks {owners}, but the model runs on {ranks}; give "
                "the table a one-dimensional mesh of all of those"
            )
    for p in kept if mesh is not None else ():
        if p.device.type not in (mesh.device_type, "meta"):
            raise NotImplementedError(
                f"{_NAME}: a sparse parameter or sharded table is on {p.device}, and FSDP moves only what it "
                f"shards; call .to({mesh.device_type!r}) on the model first"
            )


def _fully_shard(stock: Any, module: Any, **options: Any) -> Any:
    roots = [module] if isinstance(module, nn.Module) else list(module)
    modules, ignored = list(dict.fromkeys(_managed(roots))), set(options.get("ignored_params") or ())
    tables = [x for x in modules if isinstance(x, ShardedTable) and x.weight not in ignored]
    named = (
        (x, *pair) for x in modules for pair in x.named_parameters(recurse=False, remove_duplicate=False)
    )
    sparse = {(x, name): p for x, name, p in named if is_sparse(p) and p not in ignored}
    kept = [*sparse.values(), *(table.weight for table in tables)]
    if kept or any(map(is_sparse, ignored)):
        first_shard()  # clipping will meet DTensors beside other tensors
    if not kept:
        return stock(module, **options)
    groups, ranks = _data_parallel(options.get("mesh"), options.get("dp_mesh_dims"))
    _check(tables, kept, ranks, options.get("mesh"))
    result = stock(module, **{**options, "ignored_params": {*ignored, *kept}})
    dtype = getattr(options.get("mp_policy"), "param_dtype", None)
    for table in tables:
        table._lookup_dtype = dtype
    if sparse:
        state = next(filter(None, map(internals.fsdp_state, roots)))
        _replicas[state] = weakref.ref(replicas := Replicas(state, list(sparse), groups, dtype))
        for root in filter(internals.fsdp_state, roots):
            root.register_forward_pre_hook(replicas.before_forward)
            root.register_forward_hook(replicas.after_forward, always_call=True)
    return result


def _reduce(stock: Any, parameters: Any, gradients: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    for i, gradient in enumerate(gradients):
        if is_sparse(gradient):
            announce(Fallback(_NAME, _WHOLE_TABLE))
            gradients[i] = wrap_tensor(gradient).to_dense()  # in place, as it empties the list to free them
    return stock(parameters, gradients, *args, **kwargs)


def _after_backward(stock: Any, root: Any) -> None:
    stock(root)
    found = (_replicas[state]() for state in internals.fsdp_states_under(root) if state in _replicas)
    finish_backward(list(filter(None, found)))


def _edits() -> Iterator[Edit]:
    entry, reduce, finish = map(located, FSDP.targets)
    yield from swapping_code(inspect.unwrap(getattr(*entry)), _fully_shard)
    yield *reduce, calling(getattr(*reduce), _reduce)
    yield *finish, internals.untraced(getattr(*finish), _after_backward)


def _refuse_to_flatten(stock: Any, handle: Any, tensors: Sequence[Tensor]) -> Any:
    if any(map(is_sparse, tensors)):
        raise NotImplementedError(
            "FullyShardedDataParallel: a sparse parameter cannot be flattened; use fully_shard"
        )
    return stock(handle, tensors)


def _patch(_: object) -> None:
    patch(FSDP, _edits)
    patch(FLAT_FSDP, lambda: wrapping(FLAT_FSDP, calling, validate_tensors_to_flatten=_refuse_to_flatten))


def install() -> None:
    after_import("torch.distributed.fsdp", _patch)
