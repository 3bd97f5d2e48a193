"""The private torch APIs of distributed training. Most belong to DistributedDataParallel."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import distributed as ddp_module

from sparse_dispatch.lowering.torch_internals import never_compiled, sparsely_read_leaf

F = TypeVar("F", bound=Callable[..., Any])

# Where the backward of a lookup with a sparse gradient meets its table, in eager and in compiled code.
_LOOKUP_NODES = ("_LookupBackward", "_PlainLookupBackward", "_TokenBackward")


def outside_graphs(function: F) -> F:
    """`torch.compiler.disable`, but Dynamo is imported only by the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def untraced(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """Ours gets the stock function, and then its arguments. It is never compiled."""
    disabled = outside_graphs(ours)

    @functools.wraps(stock)
    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return ours(stock, *args, **kwargs)
        if args and getattr(
            args[0], "_use_python_reducer", False
        ):  # the one DDP that is traced with no break
            return stock(*args, **kwargs)
        return disabled(stock, *args, **kwargs)

    return call


def has_views(x: Tensor) -> bool:
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `x` and `storage`


def keeping_versions(tensors: Sequence[Tensor]) -> Any:
    """Writes in this context do not count. DDP does so for its buffers itself, but not on torch 2.11."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def second_gloo_group(group: Any, name: str) -> Any:
    """The same ranks and timeout, on connections of its own; None unless gloo serves the group's CPU tensors.

    `new_group` would need the ranks outside the group to take part.
    """
    cpu, gloo = torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
    backend = group._get_backend(cpu) if cpu in group._device_types else None
    if not (dist.is_gloo_available() and isinstance(backend, dist.ProcessGroupGloo)):
        return None
    store, place = dist.PrefixStore(name, group.get_group_store()), (group.rank(), group.size())
    second = dist.ProcessGroup(store, *place)
    second._register_backend(cpu, gloo, dist.ProcessGroupGloo(store, *place, backend.options._timeout))
    second._set_default_backend(gloo)
    return second


def tensors_in(output: Any) -> list[Tensor]:
    return list(ddp_module._find_tensors(output))


def sparsely_looked_up(output: Any) -> Iterator[Tensor]:
    """The parameters to which backward from this output will bring the gradient of a lookup."""
    pending: list[Any] = [x.grad_fn for x in tensors_in(output) if x.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        following = [after for after, _ in node.next_functions]
        if type(node).__name__ in _LOOKUP_NODES:
            tables = following if type(node).__name__ == "_TokenBackward" else following[:1]
            yield from (table.variable for table in tables if hasattr(table, "variable"))
        elif (table := sparsely_read_leaf(node)) is not None:
            yield table
        pending += (new := set(following) - seen - {None})
        seen |= new


def replicated_parameters(ddp: Any) -> Sequence[Tensor]:
    return ddp._module_parameters  # type: ignore[no-any-return]


def unsupported_option(ddp: Any) -> str | None:
    if getattr(ddp, "_use_python_reducer", False):
        return 'optimize_ddp="python_reducer"'
    return None if ddp.mixed_precision is None else "mixed_precision"


def divides_by_active_ranks(ddp: Any) -> bool:
    return bool(ddp._join_config.enable and not ddp._divide_by_initial_world_size)


def rebuild_reducer(ddp: Any) -> None:
    """In the middle of a forward pass, so that DDP chooses its parameters again."""
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = False
    if ddp.require_backward_grad_sync:
        ddp.reducer.prepare_for_forward()


def fsdp_state(module: torch.nn.Module) -> Any:
    """None unless `fully_shard` has taken this very module."""
    return module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]


def fsdp_states_under(root: Any) -> list[Any]:
    return root._state_ctx.all_states  # type: ignore[no-any-return]


def fsdp_setting(state: Any, name: str) -> Any:
    """FSDP keeps them with its parameters, so a module with none follows the first in its model with any."""
    for x in (state, *fsdp_states_under(state)):
        groups = x._fsdp_param_groups if hasattr(x, "_fsdp_param_groups") else [x._fsdp_param_group]
        for group in filter(None, groups):
            return getattr(group, name)
    return None
