"""What `F.embedding` and `F.embedding_bag` become when `sparse=True`. They take the same arguments.

`site` is given by the backend; see Note [Gradient tokens].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.operands import differ, same_device
from sparse_dispatch._embeddings.lookup import Bags, look_up
from sparse_dispatch._embeddings.token import Site
from sparse_dispatch.lowering.dtypes import INDICES, accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.bags import bag_offsets, checked_ids
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import surely


def _check_operands(name: str, weight: Tensor, **indices: Tensor | None) -> None:
    if weight.dim() != 2:
        raise OperandError(f"{name}: the table must be 2-D, not {weight.dim()}-D")
    for what, tensor in indices.items():
        if tensor is not None:
            if tensor.dtype not in INDICES:
                raise OperandError(f"{name}: the {what} must be int32 or int64, not {tensor.dtype}")
            same_device(name, tensor, weight)


def _padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise OperandError(f"{name}: padding_idx {padding_idx} is out of range for a table of {rows} rows")
    return padding_idx + rows if padding_idx is not None and padding_idx < 0 else padding_idx


def _limit_norms(weight: Tensor, ids: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is None:
        return
    with torch.no_grad():
        table = weight.detach()
        rows = segment_reduce(Entries(None, ids), None, table, ids.size(0), accumulation_dtype(table.dtype))
        norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
        table[ids] = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows).to(table.dtype)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
    *,
    site: Site | None = None,
) -> Tensor:
    _check_operands("embedding", weight, ids=input)
    padding = _padding_row("embedding", padding_idx, weight.size(0))
    ids = checked_ids(input.flatten(), weight.size(0), "embedding")
    _limit_norms(weight, ids, max_norm, norm_type)
    bags = Bags(ids, None, None if padding is None else ids != padding, "sum", scale_grad_by_freq)
    return look_up(weight, bags, None, site, (*input.shape, weight.size(1)))


def raw_embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = True,
    *,
    site: Site | None = None,
) -> Tensor:
    """`torch.embedding`."""
    padding = None if padding_idx < 0 else padding_idx
    return embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, site=site)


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


def _set_aside(bags: Bags, weights: Tensor | None, count: int, padding: int | None) -> tuple[Bags, Any]:
    """Moves padding, and ids past the last offset, into one more bag. So no size depends on the data."""
    assert bags.offsets is not None
    ids, nnz = bags.ids, bags.ids.size(0)
    positions = torch.arange(nnz, device=ids.device)
    kept = positions < bags.offsets[count]
    kept = kept if padding is None else kept & (ids != padding)
    before = F.pad(kept.cumsum(0), (1, 0))
    targets = torch.where(kept, before[:-1], before[-1] + positions - before[:-1])
    order = torch.zeros_like(positions).scatter(0, targets, positions)
    offsets = torch.cat([before[bags.offsets[: count + 1]], bags.offsets[-1:]])
    weights = None if weights is None else weights.where(kept, 0)[order]
    return bags._replace(ids=ids[order], offsets=offsets, kept=kept[order]), weights


def embedding_bag(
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
    *,
    site: Site | None = None,
) -> Tensor:
    weights = per_sample_weights
    if input.is_nested:
        input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
        weights = weights.values() if weights is not None and weights.is_nested else weights
    _check_operands("embedding_bag", weight, ids=input, offsets=offsets)
    _check_bags(input, offsets, mode, weights, include_last_offset)
    padding = _padding_row("embedding_bag", padding_idx, weight.size(0))
    ids = checked_ids(input.flatten(), weight.size(0), "embedding_bag")
    if offsets is None:
        count, has_tail = input.size(0), False
        offsets = torch.arange(count + 1, device=ids.device) * input.size(1)
    else:
        count, has_tail = offsets.size(0) - include_last_offset, include_last_offset
        if surely(offsets.size(0) == 0):
            ids, weights = ids[:0], None if weights is None else weights[:0]
        offsets = bag_offsets(offsets, ids.size(0))
    _limit_norms(weight, ids, max_norm, norm_type)

    bags = Bags(ids, offsets, None, mode, scale_grad_by_freq)
    weights = None if weights is None else weights.flatten()
    if padding is not None:
        bags, weights = _set_aside(bags, weights, count, padding)
    elif has_tail:  # the ids past the last offset are in a bag of their own already
        bags = bags._replace(kept=torch.arange(ids.size(0), device=ids.device) < offsets[count])
    return look_up(weight, bags, weights, site, (count, weight.size(1)))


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
