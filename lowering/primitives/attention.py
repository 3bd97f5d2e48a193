"""attention: out[i] = sum of softmax(scale * dot(q[i], k[j])) * v[j] over the entries (i, j), for each head.

Forward is one kernel, with an online softmax. Backward keeps two numbers for each row and head, and computes
the scores again: in one kernel by rows for q, and in one by columns for k and v.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.derivatives import gradients
from sparse_dispatch.lowering.ir.edge_program import ENTRY
from sparse_dispatch.lowering.ir.expressions import Expressions, Layout
from sparse_dispatch.lowering.ir.operations import SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE, numbered_text_of
from sparse_dispatch.lowering.primitives.edge_program import axes_for, run_program
from sparse_dispatch.lowering.primitives.indices import expand_offsets
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.primitives.segment_softmax import segment_softmax
from sparse_dispatch.lowering.torch_internals import forward_ad_is_active, functorch_is_active, surely


class Weights(NamedTuple):
    """An entry counts only where it is `allowed`. Dropout multiplies its weight by `kept` and by `gain`."""

    scale: Tensor  # 0-D, as is gain: a number would be part of the program, and each would build a kernel
    allowed: Tensor  # entries
    kept: Tensor  # entries x heads, or `allowed` itself
    gain: Tensor


@functools.cache
def _program(wanted: tuple[int, ...], acc: torch.dtype, kept_has_heads: bool) -> str:
    """Forward, or the gradients of these of q, k and v. That of q goes by rows, and the others by columns."""
    row, column = ("j", "i") if any(wanted) else ("i", "j")
    load, wide, narrow = Expressions().load, Layout(2, 2), Layout(2, 1)  # only 1 is told from other sizes
    q, k, v = (load(n, place, wide) for n, place in enumerate((row, column, column)))
    scale, allowed, gain = load(3, WHOLE), load(4, ENTRY), load(6, WHOLE)
    kept = load(5, ENTRY, narrow) if kept_has_heads else load(5, ENTRY)
    lowest = torch.finfo(acc).min  # not infinite, so that a row with nothing allowed gives zeros
    score = allowed.apply("where", (q * k).apply(SUM_WIDTH) * scale, lowest)
    factor = kept * (allowed * gain)
    if not wanted:
        return numbered_text_of([("peak", [score, 0.0]), ("total", [score]), ("weighted", [factor * v, 0.0])])
    g, (peak, total, mean) = load(7, row, wide), (load(n, row, narrow) for n in (8, 9, 10))
    # A GPU may sum the dot product in another order than forward did, and so pass the peak.
    softmax = (score - peak).apply("minimum", 0.0).apply("exp") / total
    loss = (g * v).apply(SUM_WIDTH) * factor
    found = gradients({score: (loss - mean) * softmax, loss: softmax}, [q, k, v])
    return numbered_text_of([("sum", [found[n]]) for n in wanted])


def _composed(entries: Entries, q: Tensor, k: Tensor, v: Tensor, weights: Weights) -> Tensor:
    """With every kind of derivative. Each head of a row is a row of its own."""
    (rows, heads, _), (scale, allowed, kept, gain), nnz = q.shape, weights, len(weights.allowed)
    row, col = (
        ((expand_offsets(ids, nnz) if entries.layout == layout else ids.long())[:, None] * heads)  # type: ignore[union-attr]
        .add(torch.arange(heads, device=q.device))
        .flatten()
        for ids, layout in ((entries.row, "csr"), (entries.col, "csc"))
    )
    scores = sampled_dot(Entries(row, col), q.flatten(0, 1), k.flatten(0, 1), scale.dtype).view(nnz, heads)
    scores = (scores * scale).where(allowed[:, None], torch.finfo(scale.dtype).min)
    alpha = segment_softmax(
        Entries(entries.row, None, "csr" if entries.layout == "csr" else "coo"), scores, rows
    )
    alpha = alpha * allowed[:, None] * (kept if kept.dim() == 2 else kept[:, None]) * gain
    out = segment_reduce(Entries(row, col), alpha.flatten(), v.flatten(0, 1), rows * heads)
    return out.view(rows, heads, v.size(2))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entries: Entries, q: Tensor, k: Tensor, v: Tensor, weights: Weights) -> Tensor:
        acc, (rows, heads, _) = weights.scale.dtype, q.shape
        pattern = axes_for(entries, rows, k.size(0)), weights.allowed.size(0), heads
        # The gradient of the scores is a difference, for which a rounded result would not do.
        dtypes = [acc, acc, acc if any(ctx.needs_input_grad) else q.dtype]
        peak, total, out = run_program(
            _program((), acc, weights.kept.dim() == 2), *pattern, [q, k, v, *weights], dtypes
        )
        ctx.layout = entries.layout
        ctx.save_for_backward(
            *entries[:2], q, k, v, *weights, peak, total, out := out.view(rows, heads, v.size(2))
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row, col, q, k, v, *rest, peak, total, out = ctx.saved_tensors
        entries, weights, needed = Entries(row, col, ctx.layout), Weights(*rest), ctx.needs_input_grad[1:4]
        if torch.is_grad_enabled():
            inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in (q, k, v)]
            q, k, v = (x.view_as(x) for x in inputs)  # one tensor may be all three
            result = _composed(entries, q, k, v, weights)
            return (
                None,
                *torch.autograd.grad(result, (q, k, v), grad.to(result.dtype), create_graph=True),
                None,
            )
        axes, sizes = axes_for(entries, q.size(0), k.size(0)), (weights.allowed.size(0), q.size(1))
        operands = [q, k, v, *weights, grad.contiguous(), peak, total, (grad * out).sum(2)]
        grads: list[Tensor | None] = [None] * 3
        wanted = tuple(n for n in (1, 2) if needed[n])
        kernels = [wanted] if surely(k.size(2) == v.size(2)) else [(n,) for n in wanted]
        for together in filter(None, [(0,) * needed[0], *kernels]):
            text, order = _program(together, peak.dtype, weights.kept.dim() == 2), -1 if any(together) else 1
            results = run_program(text, axes[::order], *sizes, operands, [q.dtype] * len(together))
            for n, result in zip(together, results, strict=True):
                grads[n] = result.view(operands[n].shape)
        return None, *grads, None


def attention(
    entries: Entries, allowed: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: Any, dropout: float = 0.0
) -> Tensor:
    """Differentiable. q, k and v are rows x heads x width, in one dtype. No position may have two entries."""
    acc, kept, gain = accumulation_dtype(q.dtype), allowed, 1.0
    if dropout:
        kept = torch.rand(allowed.size(0), q.size(1), device=q.device) >= dropout
        gain = 1 / (1 - dropout) if dropout < 1 else 0.0
    weights = Weights(q.new_full((), scale, dtype=acc), allowed, kept, q.new_full((), gain, dtype=acc))
    if functorch_is_active() or forward_ad_is_active() or any(surely(x.numel() == 0) for x in (q, k, v)):
        return _composed(entries, q, k, v, weights)
    out: Tensor = _Attention.apply(entries, q.contiguous(), k.contiguous(), v.contiguous(), weights)
    return out.to(q.dtype)
