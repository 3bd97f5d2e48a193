"""Makes stock DistributedDataParallel work on models that use this library.

Its reducer takes neither a SparseTensor nor a sparse parameter. So tables and sparse parameters are kept from
it and given to `Buckets`, and sparse tensors are kept from its broadcasts. A model that turns out to be ours
only when it runs, such as a compiled one, gets a new reducer at the end of that forward pass.
"""

import itertools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparse_dispatch._core.entries import to_dense
from sparse_dispatch._core.fallback import Fallback, announce
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.table import sparse_tables
from sparse_dispatch._patches import usage
from sparse_dispatch._patches.manifest import DDP
from sparse_dispatch._patches.patching import Edit, patch, wrapping
from sparse_dispatch.distributed import _torch_internals as internals
from sparse_dispatch.distributed._buckets import Buckets
from sparse_dispatch.distributed._collectives import broadcast
from sparse_dispatch.distributed._messages import Group, require_agreement
from sparse_dispatch.distributed._rows import Form
from sparse_dispatch.distributed._shards import sharding_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import never_compiled, version_of

_NAME = "DistributedDataParallel"


class _State:
    """What we know of one DDP."""

    def __init__(self) -> None:
        self.is_ours = self.knows_tables = False
        self.graphs_run = 0
        self.looked_up: set[Tensor] = set()  # by the functional forms
        self.native: list[str] = []  # the names of sparse parameters, which `wrap` would replace
        self.buckets: Buckets | None = None
        # The reducer needs a parameter, and starts only when one of its own gets a gradient.
        self.spare: Tensor | None = None
        self.hooks: list[Any] = []  # of the buckets
        self.guards: list[Any] = []  # hooks that keep sparse gradients from the reducer
        self.sent: dict[Tensor, tuple[int | None, int | None]] = {}  # the versions of sparse buffers
        for hooks in (self.hooks, self.guards):
            weakref.finalize(self, _remove, hooks)


_states: weakref.WeakKeyDictionary[nn.Module, _State] = weakref.WeakKeyDictionary()


def _state_of(ddp: nn.Module) -> _State:
    return _states.get(ddp) or _states.setdefault(ddp, _State())


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _any_is_ours(tensors: Collection[Tensor]) -> bool:
    """Native sparse tensors count too, as stock DDP would fail on them."""
    return usage.any_is_wrapped(tensors) or any(is_sparse(x) or sharding_of(x) for x in tensors)


@never_compiled
def _as_dense(gradient: Tensor | None) -> Tensor | None:
    if not isinstance(gradient, SparseTensor):
        return None
    announce(Fallback(_NAME, "a dense gradient for a matrix that the first forward pass did not look up"))
    return to_dense(gradient)


def _check_supported(ddp: Any, parameters: Sequence[Tensor]) -> None:
    if option := internals.unsupported_option(ddp):
        raise NotImplementedError(f"{_NAME}: {option} cannot be used with sparse gradients")
    ranks = dist.get_process_group_ranks(ddp.process_group)
    for sharding in filter(None, map(sharding_of, parameters)):
        if sorted(owners := dist.get_process_group_ranks(sharding.group)) != sorted(ranks):
            raise NotImplementedError(
                f"{_NAME}: a table is sharded over the ranks {owners}, but the model is copied over {ranks}"
            )


def _choose_parameters(stock: Any, ddp: Any) -> tuple[list[Tensor], list[bool]]:
    parameters, are_sparse = stock(ddp)
    state = _state_of(ddp)
    state.is_ours = state.is_ours or _any_is_ours(parameters)
    if not state.is_ours:
        return parameters, are_sparse
    names = {p: name for name, p in ddp.module.named_parameters()}
    tables, replicated = sparse_tables(ddp.module), [p for p in parameters if not sharding_of(p)]
    ours = {p: names[p] for p in replicated if is_sparse(p) or p in tables or p in state.looked_up}
    shards = [p for p in parameters if sharding_of(p)]
    dense = [p for p in replicated if p not in ours]
    state.native = [name for p, name in ours.items() if is_sparse(p) and not isinstance(p, SparseTensor)]
    state.buckets = state.spare = None
    _remove(state.hooks)
    if ours or shards:
        _check_supported(ddp, shards)
        if ddp.find_unused_parameters or not dense:
            state.spare = torch.zeros(1, device=ddp.device, requires_grad=True)
        idle = None if ddp.find_unused_parameters else state.spare
        state.buckets = Buckets(ours, [*dense, *shards], idle, ddp.bucket_bytes_cap)
        state.hooks += state.buckets.hooks
    chosen = dense if state.spare is None else [*dense, state.spare]
    return chosen, [False] * len(chosen)


def _name_parameters(stock: Any, ddp: Any, parameters: Sequence[Tensor]) -> Any:
    if not _state_of(ddp).is_ours:
        return stock(ddp, parameters)
    names = {p: name for name, p in ddp.module.named_parameters()}
    return {i: names.get(p, "(spare)") for i, p in enumerate(parameters)}


def _copy_module(
    stock: Any,
    module: nn.Module,
    process_group: Group,
    src: int,
    params_and_buffers_to_ignore: Any,
    broadcast_buffers: bool = True,
    **options: Any,
) -> None:
    ignored = params_and_buffers_to_ignore
    named = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
    tensors = {name: x for name, x in named if name not in ignored}
    if _any_is_ours(tensors.values()):
        copied = {name: x for name, x in tensors.items() if not sharding_of(x)}
        _check_alike(copied, process_group, next(iter(tensors.values())).device)
        for x in filter(is_sparse, copied.values()):
            broadcast(x, group=process_group, group_src=src)
        ignored = {*ignored, *(name for name, x in tensors.items() if is_sparse(x) or sharding_of(x))}
    options |= {"params_and_buffers_to_ignore": ignored, "broadcast_buffers": broadcast_buffers}
    stock(module=module, process_group=process_group, src=src, **options)


def _check_alike(tensors: dict[str, Tensor], group: Group, device: torch.device) -> None:
    claims = [f"{name} with {Form.of(wrap_tensor(x.detach()))}" for name, x in tensors.items()]
    try:
        require_agreement(_NAME, "\n".join(claims), group, device)
        return
    except OperandError:
        pass  # on every rank, which now name just the first difference
    for claim in [*claims, "no more tensors"]:
        require_agreement(_NAME, claim, group, device)


def _on_any_rank(flags: Sequence[bool], ddp: Any) -> list[int]:
    votes = torch.tensor(flags, dtype=torch.uint8, device=ddp.device)
    dist.all_reduce(votes, dist.ReduceOp.MAX, ddp.process_group)
    return votes.tolist()


def _values_version(x: Tensor) -> int | None:
    return version_of(x._stored) if isinstance(x, SparseTensor) else None


def _copy_buffers(stock: Any, ddp: Any, tensors: Sequence[Tensor], size: int, source: int = 0) -> None:
    """Before each forward pass. A sparse buffer may be a whole graph, so it is sent only after a change."""
    dense, sparse = [x for x in tensors if not is_sparse(x)], [x for x in tensors if is_sparse(x)]
    if dense or not sparse:
        stock(ddp, dense, size, source)
    if not sparse:
        return
    state, versions = _state_of(ddp), {x: version_of(x) for x in sparse}
    changed = _on_any_rank([state.sent.get(x) != (versions[x], _values_version(x)) for x in sparse], ddp)
    with internals.keeping_versions(sparse):
        for x in itertools.compress(sparse, changed):
            broadcast(x, group=ddp.process_group, group_src=source)
    state.sent = {x: (versions[x], _values_version(x)) for x in sparse}


def _before_forward(stock: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    _state_of(ddp).graphs_run = usage.graphs_run
    return stock(ddp, *args, **kwargs)


def _find_tables(ddp: Any, state: _State, output: Any) -> bool:
    """Whether there are any that the reducer still has."""
    parameters = [p for p in internals.replicated_parameters(ddp) if p.requires_grad]
    layers = sparse_tables(ddp.module).intersection(parameters)
    matrices = [p for p in parameters if p.dim() == 2 and p not in layers and not is_sparse(p)]
    if matrices:
        found = set(internals.sparsely_looked_up(output))
        state.looked_up = set(itertools.compress(matrices, _on_any_rank([p in found for p in matrices], ddp)))
    for p in matrices:
        if p not in state.looked_up and not sharding_of(p):
            state.guards.append(p.register_hook(_as_dense))
    return any(not sharding_of(p) for p in state.looked_up) or (bool(layers) and state.buckets is None)


def _needs_new_reducer(ddp: Any, state: _State, output: Any) -> bool:
    if not state.is_ours:
        parameters = internals.replicated_parameters(ddp)
        state.is_ours = state.graphs_run != usage.graphs_run or usage.any_is_wrapped(parameters)
    if state.is_ours and not state.knows_tables:
        state.knows_tables = True
        if _find_tables(ddp, state, output):
            return True
    now = dict(ddp.module.named_parameters()) if state.native else {}
    return any(isinstance(now.get(name), SparseTensor) for name in state.native)


def _expect_backward(ddp: Any, buckets: Buckets, outputs: Sequence[Tensor], is_active: bool) -> None:
    active = is_active if internals.divides_by_active_ranks(ddp) else None
    # A static graph may give a parameter its gradient in several pieces.
    buckets.expect(outputs, ddp.process_group, not ddp.static_graph, active)


def _after_forward(stock: Any, ddp: Any, output: Any) -> Any:
    state = _state_of(ddp)
    if not torch.is_grad_enabled():
        return stock(ddp, output)
    if _needs_new_reducer(ddp, state, output):
        internals.rebuild_reducer(ddp)
    if state.spare is not None and ddp.find_unused_parameters:
        output, _ = stock(ddp, (output, state.spare.clone()))  # DDP ties its outputs together in the graph
    else:
        output = stock(ddp, output)
    if state.buckets is not None and ddp.require_backward_grad_sync:
        _expect_backward(ddp, state.buckets, internals.tensors_in(output), True)
    return output


def _shadow_step(stock: Any, hook: Any) -> None:
    """Under `join`, on a rank that has run out of batches."""
    ddp, buckets = hook.ddp, _state_of(hook.ddp).buckets
    stock(hook)
    if buckets is not None and ddp.require_forward_param_sync:
        _expect_backward(ddp, buckets, [], False)
        buckets.finish(contributes=False)


def _edits() -> Iterator[Edit]:
    return wrapping(
        DDP,
        internals.untraced,
        build_params_for_reducer=_choose_parameters,
        build_debug_param_to_name_mapping=_name_parameters,
        sync_module_states=_copy_module,
        distributed_broadcast_coalesced=_copy_buffers,
        pre_forward=_before_forward,
        post_forward=_after_forward,
        main_hook=_shadow_step,
    )


def install() -> None:
    patch(DDP, _edits)
