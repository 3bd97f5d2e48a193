"""update_rows in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.ir.updates import Rule, Update
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.index_checks import ids_or_error
from sparse_dispatch.lowering.kernels.reference.segment_reduce import segment_reduce


def check_terms(update: Update) -> None:
    terms = update.terms
    for ids, size in ((terms.ids, update.tables[0].size(0)), (terms.sources, terms.x.size(0))):
        if ids is not None:
            ids_or_error(ids, size, ids.dtype, f"id {{}} is out of range for a table of {size} rows".format)


def _round_stochastically(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    nearest = x.to(dtype)
    other = nearest.nextafter(torch.where(x > nearest, torch.inf, -torch.inf).to(dtype))
    noise = torch.rand(x.shape, generator=torch.Generator(x.device).manual_seed(seed), device=x.device)
    return other.where(noise < (x - nearest) / (other.to(x.dtype) - nearest), nearest)


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    for update in updates:
        check_terms(update)
    for terms, tables, scalars, seed, skip in updates:
        if skip is not None and skip:
            continue
        rows: Tensor | slice = slice(None)
        g = terms.x.to(acc)
        if terms.ids is not None:
            distinct, groups = terms.ids.unique(return_inverse=True)
            rows = distinct
            row, col = (
                Axis(t, n, terms.nnz, g.device) for t, n in [(groups, len(distinct)), (terms.sources, len(g))]
            )
            g = g.new_empty((row.size, g.size(1)))
            segment_reduce(row, col, terms.weights, terms.x, acc, IDENTITY, (), [g])
        matrices = [t if t.dim() == 2 else t.unsqueeze(1) for t in tables]
        results = list(rule(g, *(t[rows].to(acc) for t in matrices), *scalars))
        if seed is not None:
            results[0] = _round_stochastically(results[0], tables[0].dtype, seed)
        for matrix, result in zip(matrices, results, strict=True):
            matrix[rows] = result.to(matrix.dtype)
