"""masked_attention and masked_attention_backward: ATen's flash attention for the CPU, less what a mask hides.

They take the results of `tile_mask`, and call ATen's operators where those say so. Neither has a derivative:
the compiler emits them after differentiation.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, counted, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.cpu import masked_attention as cpu
from sparse_dispatch.lowering.kernels.cpu.tile_mask import ROWS
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.primitives.tile_mask import as_4d, count_or
from sparse_dispatch.lowering.torch_internals import FLASH_ATTENTION, FLASH_ATTENTION_BACKWARD

_HEADS_INSIDE_ROWS = (0, 2, 1, 3)


def _by_rows(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_permuted(shape, _HEADS_INSIDE_ROWS[: len(shape)], dtype=dtype, device=like.device)


def _new_outputs(q: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Laid out as ATen's are."""
    return torch.empty_like(as_4d(q)), _by_rows(q, q.shape[:3], accumulation_dtype(q.dtype))


def _new_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(_by_rows(x, x.shape, x.dtype) for x in (q, k, v))


def _ran_sparsely(
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    mask: Tensor,
    words: Tensor,
    counts: Tensor,
    scale: Any,
) -> bool:
    (_, used, has_bias), acc, width = counts.tolist(), accumulation_dtype(inputs[0].dtype), inputs[0].size(3)
    if used < 0 or (kernel := cpu.kernel_for(acc, mask.dtype, width)) is None:
        return False
    sums = [x if x.dtype == acc else torch.empty_like(x, dtype=acc) for x in results]
    operands = [*(x.to(acc) for x in inputs), *sums]
    scale = width**-0.5 if scale is None else scale
    cpu.masked_attention(kernel, operands, as_4d(mask) if has_bias else None, words.contiguous(), scale)
    for result, computed in zip(results, sums, strict=True):
        if result is not computed:
            result.copy_(computed)
    return True


def _laid_out(results: Sequence[Tensor], like: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x if x.stride() == y.stride() else y.copy_(x) for x, y in zip(results, like, strict=True))


def _forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, words: Tensor, counts: Tensor, scale: Any) -> Any:
    inputs, results = [*map(as_4d, (q, k, v))], _new_outputs(q)
    if _ran_sparsely(inputs, results, mask, words, counts, scale):
        return results
    return _laid_out(FLASH_ATTENTION(*inputs, attn_mask=mask, scale=scale), results)


def _backward(*arguments: Any) -> Any:
    q, k, v, mask, words, counts, scale, out, logsumexp, grad = arguments
    (q, k, v, out, grad), results = map(as_4d, (q, k, v, out, grad)), _new_gradients(*arguments)
    if _ran_sparsely((q, k, v, out, logsumexp, grad), results, mask, words, counts, scale):
        return results
    dense = FLASH_ATTENTION_BACKWARD(grad, q, k, v, out, logsumexp, 0.0, False, attn_mask=mask, scale=scale)
    return _laid_out(dense, results)


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor mask, Tensor words, Tensor counts, float? scale"
FORWARD = define(f"masked_attention({_INPUTS}) -> (Tensor, Tensor)", _forward, _new_outputs, needs_host=True)
BACKWARD = define(
    f"masked_attention_backward({_INPUTS}, Tensor out, Tensor logsumexp, Tensor grad)"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
    needs_host=True,
)


@cost_of(FORWARD, BACKWARD)
def _cost(
    results: Any, q: Any, k: Any, v: Any, mask: Any, words: Any, counts: Any, _: Any, *rest: Any
) -> Cost:
    """Forward has two products, and backward five. Each tile of queries meets the keys that it uses."""
    used = counted("used_keys", lambda words, counts: count_or(words.numel(), counts, 1), words, counts)
    rows = math.prod(q.shape[:2]) * ((q.shape[2] + ROWS - 1) // ROWS) * ROWS
    pairs = used * rows // math.prod(words.shape[:3])
    return Cost((10 if rest else 4) * pairs * q.shape[3], size_of(q, k, v, words, rest), size_of(results))
