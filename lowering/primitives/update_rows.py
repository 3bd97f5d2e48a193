"""update_rows: groups terms by row, sums them, and updates each distinct row once, in many tables."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.select import kernels_for
from sparse_dispatch.lowering.primitives.matrix import as_rows
from sparse_dispatch.lowering.updates import Rule, Terms, Update


def _checked(update: Update) -> Update:
    """With the strides that the kernels need."""
    (ids, sources, weights, x), (table, *states) = update.terms, update.tables
    nnz, (rows, width) = update.terms.nnz, table.shape
    lists = [t for t in (ids, sources, weights) if t is not None]
    if (
        x.shape != (x.size(0) if sources is not None else rows if ids is None else nnz, width)
        or any(t.shape != (nnz,) for t in lists)
        or any(t is not None and t.dtype != torch.int64 for t in (ids, sources))
        or any(state.shape not in ((rows, width), (rows,)) for state in states)
        or any(t.dim() == 2 and width > 1 and t.stride(1) != 1 for t in update.tables)
        or any(t.device != table.device for t in (x, *lists, *states))
    ):
        described = ", ".join(f"{tuple(t.shape)} on {t.device}" for t in (x, *lists, *states))
        raise OperandError(f"update_rows: a {rows} x {width} table on {table.device} cannot take {described}")
    ids, sources, weights = (t if t is None else t.contiguous() for t in (ids, sources, weights))
    return update._replace(terms=Terms(ids, sources, weights, x.contiguous() if width == 1 else as_rows(x)))


def update_rows(rule: Rule, updates: Sequence[Update]) -> None:
    """Knows nothing of autograd, but counts as a write. Tables that can share a kernel share its launch."""
    batches: dict[Hashable, list[Update]] = defaultdict(list)
    for update in map(_checked, updates):
        (ids, _, weights, x), table = update.terms, update.tables[0]
        if update.terms.nnz and table.numel():
            kinds = [(t.dtype, t.dim()) for t in (x, *update.tables)]
            width = None if ids is None else x.size(1)
            batches[x.device, width, getattr(weights, "dtype", None), update.seed is None, *kinds].append(
                update
            )
    for batch in batches.values():
        x, table = batch[0].terms.x, batch[0].tables[0]
        acc = accumulation_dtype(x.dtype, table.dtype)
        kernels_for(x.device, (x.dtype, table.dtype)).update_rows(rule, batch, acc)
        torch.autograd.graph.increment_version([t for update in batch for t in update.tables])
