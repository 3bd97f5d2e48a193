"""segment_softmax: the softmax of each column of x, over the entries of each row of a pattern."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.primitives.edge_program import axes_for, run_program
from sparse_dispatch.lowering.primitives.indices import expand_offsets
from sparse_dispatch.lowering.primitives.library import needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import forward_ad_is_active, functorch_is_active, is_traced

_STATISTICS = "return peak(x0[e,h], 0.0), total(x0[e,h])"
_SHIFT = "t0 = sub(x0[e,h], x1[i,h])"
_PROGRAMS = {
    False: f"{_SHIFT}; t1 = exp(t0); t2 = div(t1, x2[i,h]); return each(t2)",
    True: f"{_SHIFT}; t1 = sub(t0, x2[i,h]); return each(t1)",
}


def _total_at_entries(entries: Entries, x: Tensor, rows: int) -> Tensor:
    return segment_reduce(entries.transposed(), None, segment_reduce(entries, None, x, rows), x.size(0))


def _composed(entries: Entries, x: Tensor, rows: int, log: bool) -> Tensor:
    """In the form that the compiler finds, and that has every kind of derivative."""
    assert entries.row is not None
    ids = expand_offsets(entries.row, x.size(0)) if entries.layout == "csr" else entries.row.long()
    wide = x.to(accumulation_dtype(x.dtype))
    peaks = wide.new_zeros((rows, x.size(1))).scatter_reduce(
        0, ids[:, None].expand(x.shape), wide.detach(), "amax", include_self=False
    )
    shifted = wide - peaks.index_select(0, ids)
    totals = _total_at_entries(entries, powers := shifted.exp(), rows)
    return (shifted - totals.log() if log else powers / totals).to(x.dtype)


def _fused(entries: Entries, x: Tensor, rows: int, log: bool) -> Tensor:
    pattern, acc = (axes_for(entries, rows)[:1], x.size(0), x.size(1)), accumulation_dtype(x.dtype)
    peaks, totals = run_program(_STATISTICS, *pattern, [x], [acc, acc])
    return run_program(_PROGRAMS[log], *pattern, [x, peaks, totals.log_() if log else totals], [x.dtype])[0]


class _SegmentSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entries: Entries, x: Tensor, rows: int, log: bool) -> Tensor:
        ctx.layout, ctx.rows, ctx.log = entries.layout, rows, log
        ctx.save_for_backward(entries.row, y := _fused(entries, x, rows, log))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row, y = ctx.saved_tensors
        entries = Entries(row, None, ctx.layout)
        if ctx.log:
            return None, grad - y.exp() * _total_at_entries(entries, grad, ctx.rows), None, None
        return None, y * (grad - _total_at_entries(entries, grad * y, ctx.rows)), None, None


def segment_softmax(entries: Entries, x: Tensor, rows: int, log: bool = False) -> Tensor:
    """Differentiable. `entries` has no columns, and `x` is entries x anything. It rounds once."""
    if is_traced(x) or x.is_meta or functorch_is_active() or forward_ad_is_active() or not x.numel():
        return _composed(entries, x, rows, log)
    if not needs_autograd(x):
        return _fused(entries, x, rows, log)
    # Backward subtracts nearly equal numbers, so it needs the result before it is rounded.
    y: Tensor = _SegmentSoftmax.apply(entries, x.to(accumulation_dtype(x.dtype)), rows, log)
    return y.to(x.dtype)
