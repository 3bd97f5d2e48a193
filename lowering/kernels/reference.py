"""The kernels in plain torch: for any dtype and device, and for the other kernels to be tested against."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.axis import Axis, offsets_of
from sparse_dispatch.lowering.epilogue import IDENTITY, Epilogue
from sparse_dispatch.lowering.errors import IndexRangeError
from sparse_dispatch.lowering.updates import Rule, Update

_CHUNK_ELEMENTS = 1 << 22


def _chunks(nnz: int, width: int) -> Iterator[slice]:
    """Slices of the entries, so that no temporary holds nnz x width elements."""
    step = max(_CHUNK_ELEMENTS // width, 1)
    return (slice(start, start + step) for start in range(0, nnz, step))


def segment_reduce(
    row: Axis,
    col: Axis,
    weights: Tensor | None,
    x: Tensor,
    acc: torch.dtype,
    epilogue: Epilogue,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    sums = x.new_zeros((row.size, x.size(1)), dtype=acc)
    for chunk in _chunks(row.nnz, x.size(1)):
        terms = x[col.ids[chunk]].to(acc)
        if weights is not None:
            terms *= weights[chunk, None]
        sums.index_add_(0, row.ids[chunk].long(), terms)
    for output, result in zip(outputs, epilogue.evaluate(sums, operands), strict=True):
        output.copy_(result)


def sampled_dot(row: Axis, col: Axis, p: Tensor, q: Tensor, acc: torch.dtype, output: Tensor) -> None:
    for chunk in _chunks(row.nnz, p.size(1)):
        output[chunk] = (p[row.ids[chunk]].to(acc) * q[col.ids[chunk]].to(acc)).sum(1)


def segment_argmax(
    row: Axis, col: Axis, weights: Tensor | None, x: Tensor, sign: int, acc: torch.dtype, output: Tensor
) -> None:
    ids, entries = row.ids.long()[:, None], torch.arange(row.nnz, device=x.device)[:, None]
    output.fill_(row.nnz)
    for columns in _chunks(x.size(1), max(row.nnz, 1)):
        terms = x[:, columns][col.ids].to(acc)
        terms = terms if weights is None else terms * weights[:, None]
        where, found = ids.expand_as(terms), output[:, columns]
        best = terms.new_zeros(found.shape)
        best.scatter_reduce_(0, where, terms, "amax" if sign > 0 else "amin", include_self=False)
        wins = (terms == best.gather(0, where)) | terms.isnan()
        found.scatter_reduce_(0, where, entries.where(wins, row.nnz), "amin")


def repeat_indices(
    sources: Sequence[Tensor | None], steps: Sequence[int], sizes: Sequence[int], output: Tensor
) -> None:
    for row, source, step, size in zip(output, sources, steps, sizes, strict=True):
        ids = torch.arange(size, device=output.device) if source is None else source
        row.view(-1, size, step).copy_(ids[:, None])


def spell_out(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Every position in the ranges of these starts and lengths: the number of its range, and itself."""
    lengths = lengths.long()
    owners = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    return owners, torch.arange(len(owners), device=owners.device).add_(shifts[owners])


def take_lines(starts: Tensor, offsets: Tensor, source: Tensor, output: Tensor) -> None:
    output.copy_(source[spell_out(starts, offsets.diff())[1]])


class Factor(NamedTuple):
    row: Axis
    col: Axis
    values: Tensor


def _entries_in_rows(ids: Tensor, row: Axis) -> tuple[Tensor, Tensor]:
    """Each pair of an id and an entry in that row."""
    offsets, order = row.grouping
    owners, positions = spell_out(offsets[ids], offsets.diff()[ids])
    return owners, positions if order is None else order[positions]


def sparse_product(a: Factor, b: Factor) -> tuple[Tensor, Tensor, Tensor]:
    left, right = _entries_in_rows(a.col.ids, b.row)
    columns = max(b.col.size, 1)
    keys, slots = (a.row.ids[left].long() * columns + b.col.ids[right]).unique(return_inverse=True)
    values = a.values.new_zeros(len(keys)).index_add_(0, slots, a.values[left] * b.values[right])
    return offsets_of(keys // columns, a.row.size, torch.int64), keys % columns, values


def sampled_sparse_dot(row: Axis, col: Axis, p: Factor, q: Factor) -> Tensor:
    wanted, right = _entries_in_rows(col.ids, q.row)
    stored, order = (p.row.ids.long() * p.col.size + p.col.ids).sort(stable=True)
    keys = row.ids[wanted].long() * p.col.size + q.col.ids[right]
    starts = torch.searchsorted(stored, keys)
    pairs, left = spell_out(starts, torch.searchsorted(stored, keys, right=True) - starts)
    terms = p.values[order[left]] * q.values[right[pairs]]
    return terms.new_zeros(row.nnz).index_add_(0, wanted[pairs], terms)


def check_terms(update: Update) -> None:
    terms = update.terms
    for ids, size in ((terms.ids, update.tables[0].size(0)), (terms.sources, terms.x.size(0))):
        if ids is not None and (outside := (ids < 0) | (ids >= size)).any():
            raise IndexRangeError(f"id {int(ids[outside][0])} is out of range for a table of {size} rows")


def _round_stochastically(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    nearest = x.to(dtype)
    other = nearest.nextafter(torch.where(x > nearest, torch.inf, -torch.inf).to(dtype))
    noise = torch.rand(x.shape, generator=torch.Generator(x.device).manual_seed(seed), device=x.device)
    return other.where(noise < (x - nearest) / (other.to(x.dtype) - nearest), nearest)


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    for update in updates:
        check_terms(update)
    for terms, tables, scalars, seed in updates:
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
