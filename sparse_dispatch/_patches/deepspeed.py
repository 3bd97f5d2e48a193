"""Makes DeepSpeed's engine leave the sparse gradients of a wrapped or compiled model to us."""

import importlib.util
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._embeddings.table import sparse_tables
from sparse_dispatch._patches import usage
from sparse_dispatch._patches.after_import import after_import
from sparse_dispatch._patches.manifest import DEEPSPEED
from sparse_dispatch._patches.patching import Edit, calling, patch, wrapping
from sparse_dispatch.distributed._gradients import no_gradient, set_gradient, summed_gradients
from sparse_dispatch.distributed._shards import sharding_of
from sparse_dispatch.distributed._torch_internals import untraced

_compiled: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # engines


def _surely_sparse(model: nn.Module) -> list[tuple[str, Tensor]]:
    tables = sparse_tables(model)
    return [
        (name, p) for name, p in model.named_parameters() if p.requires_grad and (p in tables or is_sparse(p))
    ]


def _check_stage(engine: Any, model: nn.Module) -> None:
    if (stage := int(engine.zero_optimization_stage())) and (sparse := _surely_sparse(model)):
        raise NotImplementedError(
            f"DeepSpeed: ZeRO stage {stage} flattens gradients into dense partitions, so it cannot take the "
            f"sparse gradient of {sparse[0][0]}; use stage 0, or a dense gradient (sparse=False)"
        )


def _take_model(stock: Any, engine: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if any(map(sharding_of, model.parameters())):
        raise NotImplementedError(
            "DeepSpeed: it would treat the shards of a table as copies; use DistributedDataParallel"
        )
    if usage.any_is_wrapped(model.parameters()):
        _check_stage(engine, model)
    return stock(engine, model, *args, **kwargs)


def _with_sparse_gradients(engine: Any) -> list[Tensor]:
    """On any rank: the functional lookups may take any matrix."""
    parameters = [p for p in engine.module.parameters() if p.requires_grad and p.numel()]
    known = {p for _, p in _surely_sparse(engine.module)}
    flags = [p in known or is_sparse(p.grad) for p in parameters]
    votes = torch.tensor(flags, dtype=torch.uint8, device=engine.device)
    dist.all_reduce(votes, dist.ReduceOp.MAX, engine.seq_data_parallel_group)
    return [p for p, vote in zip(parameters, votes.tolist(), strict=True) if vote]


def _reduce_sparse(engine: Any, parameters: Sequence[Tensor]) -> None:
    group, wire = engine.seq_data_parallel_group, engine.communication_data_type
    divisor = group.size() / engine.sequence_parallel_size if engine.gradient_average else 1
    sums = summed_gradients(parameters, [p.grad for p in parameters], group, divisor, wire)
    for p, total in zip(parameters, sums, strict=True):
        set_gradient(
            p, no_gradient(p) if total is None else total
        )  # DeepSpeed would make dense zeros of None


def _reduce(stock: Any, engine: Any, grads: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_ours = engine in _compiled or usage.any_is_wrapped(engine.module.parameters())
    sparse = _with_sparse_gradients(engine) if is_ours and grads is None else []
    if sparse:
        _reduce_sparse(engine, sparse)
    try:
        for p in sparse:
            p.requires_grad_(False)  # so that the engine passes it over
        return stock(engine, grads, *args, **kwargs)
    finally:
        for p in sparse:
            p.requires_grad_(True)


def _forward(stock: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = usage.graphs_run
    output = stock(engine, *args, **kwargs)
    if usage.graphs_run != before and engine not in _compiled:
        _check_stage(engine, engine.module)
        _compiled.add(engine)
    return output


def _edits() -> Iterator[Edit]:
    return wrapping(
        DEEPSPEED,
        # Nothing below an untraced function is compiled, and the model runs below `forward`.
        lambda stock, ours: (calling if ours is _forward else untraced)(stock, ours),
        forward=_forward,
        configure_distributed_model=_take_model,
        buffered_allreduce_fallback=_reduce,
    )


def install() -> None:
    if importlib.util.find_spec("deepspeed") is not None:
        after_import("deepspeed.runtime.engine", lambda _: patch(DEEPSPEED, _edits))
