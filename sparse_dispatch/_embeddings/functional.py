"""What `F.embedding` and `F.embedding_bag` become when `sparse=True`. They take the same arguments.

`site` is given by the backend; see Note [Gradient tokens].
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.operands import differ, same_device
from sparse_dispatch._embeddings.lookup import Join, Request, look_up, look_up_together
from sparse_dispatch._embeddings.token import Site
from sparse_dispatch.lowering.dtypes import INDICES, accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.features import ROWS, checked_bags
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.bags import checked_ids
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import is_readable, surely


def _check_operands(name: str, weight: Tensor, ids: Tensor, offsets: Tensor | None = None) -> None:
    if weight.dim() != 2:
        raise OperandError(f"{name}: the table must be 2-D, not {weight.dim()}-D")
    for what, tensor in (("ids", ids), ("offsets", offsets)):
        if tensor is not None:
            if tensor.dtype not in INDICES:
                raise OperandError(f"{name}: the {what} must be int32 or int64, not {tensor.dtype}")
            same_device(name, tensor, weight)


def _padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise OperandError(f"{name}: padding_idx {padding_idx} is out of range for a table of {rows} rows")
    return None if padding_idx is None else int(padding_idx)


def _limit_norms(name: str, weight: Tensor, input: Tensor, max_norm: float, norm_type: float) -> None:
    with torch.no_grad():
        table, ids = weight.detach(), checked_ids(input.flatten(), weight.size(0), name)
        rows = segment_reduce(Entries(None, ids), None, table, ids.size(0), accumulation_dtype(table.dtype))
        norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
        table[ids] = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows).to(table.dtype)


def _rows(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
) -> Request:
    _check_operands("embedding", weight, input)
    padding = _padding_row("embedding", padding_idx, weight.size(0))
    if max_norm is not None:
        _limit_norms("embedding", weight, input, max_norm, norm_type)
    options = ROWS, padding, False, bool(scale_grad_by_freq)
    return Request(weight, input.flatten(), None, None, options, input.shape)


def embedding(*args: Any, site: Site | None = None, **kwargs: Any) -> Tensor:
    return look_up(_rows(*args, **kwargs), site)


def _raw_rows(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
) -> Request:
    padding = None if padding_idx < 0 else padding_idx
    return _rows(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)


def raw_embedding(*args: Any, site: Site | None = None, **kwargs: Any) -> Tensor:
    """`torch.embedding`."""
    return look_up(_raw_rows(*args, **kwargs), site)


def _check_bags(
    input: Tensor, offsets: Tensor | None, mode: str, weights: Tensor | None, closed: bool
) -> None:
    problem = None
    if mode not in ("sum", "mean", "max"):
        problem = f"the mode must be sum, mean or max, not {mode!r}"
    elif input.dim() not in (1, 2):
        problem = f"the ids must be 1-D or 2-D, not {input.dim()}-D"
    elif input.dim() == 2 and offsets is not None:
        problem = "each row of 2-D ids is a bag, so there must be no offsets"
    elif input.dim() == 1 and (offsets is None or offsets.dim() != 1):
        problem = "1-D ids need 1-D offsets"
    elif offsets is not None and closed and surely(offsets.size(0) == 0):
        problem = "include_last_offset needs at least one offset"
    elif weights is not None and mode != "sum":
        problem = f"per_sample_weights need the mode sum, not {mode}"
    elif weights is not None and not weights.is_floating_point():
        problem = f"per_sample_weights must be floating-point, not {weights.dtype}"
    elif weights is not None and (
        weights.dim() != input.dim() or any(map(differ, weights.shape, input.shape))
    ):
        problem = f"per_sample_weights of shape {tuple(weights.shape)} do not fit ids of {tuple(input.shape)}"
    if problem:
        raise OperandError(f"embedding_bag: {problem}")
    if weights is not None:
        same_device("embedding_bag", weights, input)


def _bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = True,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Request:
    weights = per_sample_weights
    if input.is_nested:
        input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
        weights = weights.values() if weights is not None and weights.is_nested else weights
    _check_operands("embedding_bag", weight, input, offsets)
    _check_bags(input, offsets, mode, weights, include_last_offset)
    padding = _padding_row("embedding_bag", padding_idx, weight.size(0))
    if max_norm is not None:
        if offsets is not None and is_readable(offsets) and not runs_triton(offsets.device):
            checked_bags(offsets, input.numel())
        _limit_norms("embedding_bag", weight, input, max_norm, norm_type)
    if weights is not None:
        weights = weights.flatten().to(accumulation_dtype(weight.dtype))
    closed = bool(include_last_offset) and offsets is not None
    count = input.size(0) if offsets is None else offsets.size(0) - int(closed)
    return Request(
        weight, input, offsets, weights, (mode, padding, closed, bool(scale_grad_by_freq)), (count,)
    )


def embedding_bag(*args: Any, site: Site | None = None, **kwargs: Any) -> Tensor:
    return look_up(_bags(*args, **kwargs), site)


# Each checks the arguments of a lookup, and applies its `max_norm`.
REQUESTS: dict[str, Callable[..., Request]] = {
    "embedding": _rows,
    "embedding_bag": _bags,
    "raw_embedding": _raw_rows,
}


def batched_lookups(
    calls: Sequence[tuple[str, Any, Any]], joins: Sequence[Any], others: Sequence[Tensor], site: Site | None
) -> tuple[Tensor, ...]:
    """What the backend puts in place of many lookups. A call is a name in REQUESTS, and its arguments."""
    requests = [REQUESTS[name](*args, **kwargs) for name, args, kwargs in calls]
    return look_up_together(requests, [Join(*join) for join in joins], others, site)


LOOKUPS: dict[Any, Callable[..., Tensor]] = {
    F.embedding: embedding,
    F.embedding_bag: embedding_bag,
    torch.embedding: raw_embedding,
}

# The positions of `weight` and `sparse`.
_POSITIONS = {embedding: (1, 6), embedding_bag: (1, 7), raw_embedding: (0, 4)}


def table_and_flag(lookup: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The `weight` and `sparse` arguments of a call."""
    weight, sparse = _POSITIONS[lookup]
    return (
        args[weight] if len(args) > weight else kwargs.get("weight"),
        args[sparse] if len(args) > sparse else kwargs.get("sparse", False),
    )
