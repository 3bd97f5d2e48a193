"""A lookup of checked ids, and its gradients."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.table_gradient import concatenated, summed
from sparse_dispatch._embeddings.token import Site, deposit, table_gradient, without_skipped
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.primitives import scatter_add
from sparse_dispatch.lowering.primitives.bags import occurrences
from sparse_dispatch.lowering.primitives.indices import expand_offsets
from sparse_dispatch.lowering.primitives.library import needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.primitives.segment_argmax import segment_argmax
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.torch_internals import is_traced


class Bags(NamedTuple):
    """Private int64 tensors. With no `offsets`, each id is a bag. The last bag may be an unwanted one."""

    ids: Tensor
    offsets: Tensor | None
    kept: Tensor | None  # the ids that get a gradient, if not all
    mode: str
    scale_by_frequency: bool

    @property
    def entries(self) -> Entries:
        return Entries(self.offsets, self.ids, "coo" if self.offsets is None else "csr")

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.ids.size(0) if self.offsets is None else self.offsets.size(0) - 1

    def sizes(self) -> Tensor:
        """As a column, and at least 1."""
        assert self.offsets is not None
        return self.offsets.diff().clamp_min(1).unsqueeze(1)


def _pool(table: Tensor, bags: Bags, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The result, and for the mode max the entry that each element came from."""
    if bags.mode == "sum":
        return segment_reduce(bags.entries, weights, table, bags.count), None
    if bags.mode == "mean":
        sums = segment_reduce(bags.entries, None, table, bags.count, accumulation_dtype(table.dtype))
        return sums.div_(bags.sizes()).to(table.dtype), None
    winners = segment_argmax(bags.entries, None, table, bags.count)
    rows = F.pad(bags.ids, (0, 1))[winners]
    return table.gather(0, rows).masked_fill_(winners == bags.ids.size(0), 0), winners


def _terms(grad: Tensor, bags: Bags, weights: Tensor | None, winners: Tensor | None) -> Terms:
    nnz, wide = bags.ids.size(0), accumulation_dtype(grad.dtype)
    sources = None
    if winners is not None:
        grad = grad.masked_fill(winners == nnz, 0)  # empty bags share the spare row, and would race
        grad = grad.new_zeros((nnz + 1, grad.size(1))).scatter(0, winners, grad)[:nnz]
    elif bags.offsets is not None:
        sources = expand_offsets(bags.offsets, nnz)
        grad = grad.to(wide) / bags.sizes() if bags.mode == "mean" else grad
    if bags.scale_by_frequency:
        counts = occurrences(bags.ids if bags.kept is None else bags.ids.where(bags.kept, -1)).to(wide)
        weights = counts.reciprocal() if weights is None else weights / counts
    return Terms(bags.ids, sources, weights, grad)


def _dense_gradient(terms: Terms, kept: Tensor | None, rows: int, dtype: torch.dtype) -> Tensor:
    """For a table that the graph also uses densely. The Inductor pass adds it in place to that gradient."""
    ids, sources, weights, x = terms
    if kept is not None and sources is None:  # a bag that is not kept has no gradient anyway
        x = x.where(kept.unsqueeze(1), 0)
    zeros = x.new_zeros((rows, x.size(1)), dtype=dtype)
    gradient: Tensor = scatter_add.OPERATOR(zeros, [ids], sources, weights, x, 1)
    return gradient


def _gradient(terms: Terms, kept: Tensor | None, rows: int, dtype: torch.dtype) -> Tensor:
    if is_traced(terms.x):
        return _dense_gradient(terms, kept, rows, dtype)
    parts = [without_skipped(terms, kept)]
    if needs_autograd(terms.x, terms.weights):
        return from_values(*summed(concatenated(parts), rows, dtype))
    return table_gradient(parts, rows, dtype)


def gradient_of_rows(grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    """The table's gradient after a stock lookup, which has checked the ids."""
    ids = ids.flatten().to(torch.int64, copy=True)
    bags = Bags(ids, None, None if padding < 0 else ids != padding, "sum", by_frequency)
    terms = _terms(grad.reshape(len(ids), grad.size(-1)), bags, None, None)
    return _gradient(terms, bags.kept, rows, grad.dtype)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: Tensor,
        weights: Tensor | None,
        token: Any,
        site: int,
        bags: Bags,
        shape: Sequence[int],
    ) -> Tensor:
        pooled, winners = _pool(table, bags, weights)
        ctx.site, ctx.options, ctx.rows, ctx.dtype = site, bags[3:], table.size(0), table.dtype
        ctx.save_for_backward(table if ctx.needs_input_grad[1] else None, weights, token, winners, *bags[:3])
        return _shaped(pooled, shape).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, weights, token, winners, *indices = ctx.saved_tensors
        bags = Bags(*indices, *ctx.options)
        grad = grad.reshape(math.prod(grad.shape[:-1]), grad.size(-1))
        if bags.offsets is not None and bags.kept is not None:
            grad = F.pad(grad, (0, 0, 0, 1))
        grad_table = grad_weights = grad_token = None
        if ctx.needs_input_grad[1]:
            grad_weights = sampled_dot(bags.entries, grad, table, weights.dtype)
        if ctx.needs_input_grad[2]:
            grad_token = deposit(token, ctx.site, *_terms(grad, bags, weights, winners), bags.kept)
        elif ctx.needs_input_grad[0]:
            grad_table = _gradient(_terms(grad, bags, weights, winners), bags.kept, ctx.rows, ctx.dtype)
        return grad_table, grad_weights, grad_token, None, None, None


def _shaped(pooled: Tensor, shape: Sequence[int]) -> Tensor:
    return pooled[: math.prod(shape[:-1])].view(shape)


def look_up(
    table: Tensor, bags: Bags, weights: Tensor | None, site: Site | None, shape: Sequence[int]
) -> Tensor:
    token, number = site or (None, 0)
    if not needs_autograd(table, weights, token):
        return _shaped(_pool(table, bags, weights)[0], shape)
    result: Tensor = _Lookup.apply(table, weights, token, number, bags, shape)
    return result
