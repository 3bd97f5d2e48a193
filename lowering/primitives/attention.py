"""attention: out[i] = sum of softmax(scale * dot(q[i], k[j])) * v[j] over the entries (i, j), for each head.

Forward is one kernel, with an online softmax. Backward keeps two numbers for each row and head, and computes
the scores again: in one kernel by rows for q, and in one by columns for k and v.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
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


def _program(text: str, weights: Weights, row: str = "i", column: str = "j") -> str:
    """`text` goes on from t3, the score, and t5, the factor of the weight."""
    lowest = torch.finfo(
        weights.scale.dtype
    ).min  # not infinite, so that a row with nothing allowed gives zeros
    names = {"q": f"x0[{row},h]", "k": f"x1[{column},h]", "v": f"x2[{column},h]", "g": f"x7[{row},h]"}
    names |= {"peak": f"x8[{row},h]", "total": f"x9[{row},h]", "mean": f"x10[{row},h]"}
    kept = "x5[e,h]" if weights.kept.dim() == 2 else "x5[e]"
    return (
        f"t0 = mul({{q}}, {{k}}); t1 = sum_width(t0); t2 = mul(t1, x3[0]); t3 = where(x4[e], t2, {lowest}); "
        f"t4 = mul(x4[e], x6[0]); t5 = mul({kept}, t4); {text}"
    ).format(**names)


_FORWARD = "t6 = mul(t5, {v}); return peak(t3, 0.0), total(t3), weighted(t6, 0.0)"
# t9 is the softmax, and t16 the gradient of the dot product. A GPU may sum that in another order than before.
_BACKWARD = (
    "t6 = sub(t3, {peak}); t7 = minimum(t6, 0.0); t8 = exp(t7); t9 = div(t8, {total}); t10 = mul({g}, {v}); "
    "t11 = sum_width(t10); t12 = mul(t11, t5); t13 = sub(t12, {mean}); t14 = mul(t13, t9); "
    "t15 = mul(t14, x3[0]); t16 = where(x4[e], t15, 0.0); "
)
_FOR_Q = _BACKWARD + "t17 = mul(t16, {k}); return sum(t17)"
_BY_COLUMNS = _BACKWARD + "t17 = mul(t16, {q}); t18 = mul(t9, t5); t19 = mul(t18, {g}); return "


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
        peak, total, out = run_program(_program(_FORWARD, weights), *pattern, [q, k, v, *weights], dtypes)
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
        if needed[0]:
            grads[0] = run_program(_program(_FOR_Q, weights), axes, *sizes, operands, [q.dtype])[0].view(
                q.shape
            )
        wanted = [n for n in (1, 2) if needed[n]]
        for together in [wanted] if surely(k.size(2) == v.size(2)) else [[n] for n in wanted]:
            if together:
                text = _BY_COLUMNS + ", ".join("sum(t17)" if n == 1 else "sum(t19)" for n in together)
                dtypes = [q.dtype] * len(together)
                results = run_program(_program(text, weights, "j", "i"), axes[::-1], *sizes, operands, dtypes)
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
