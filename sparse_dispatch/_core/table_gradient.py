"""The sparse gradient of an embedding table, before anybody has looked at it.

Note [Pending gradients]
Backward returns a COO SparseTensor whose Contents hold only the terms of the gradient: ids, and rows of the
output's gradient. An optimizer sums them inside its update. Reading the pattern or the values sums them
instead, once, into a coalesced tensor. Terms are never written to, so tensors may share them, and they must
be private copies: callers and Inductor both reuse their buffers.

On a GPU the number of distinct rows is a size that the host would wait for. So what a training step does to a
gradient (adding, scaling, clamping, its norm) leaves it pending there, with its sums padded if it needs them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import Contents, SparseTensor
from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.kernels.spans import PaddedTerms, Span, SpanColumns
from sparse_dispatch.lowering.primitives.sum_terms import padded_sums, sum_terms
from sparse_dispatch.lowering.torch_internals import (
    count_as_written,
    make_matrix_wrappers,
    make_wrapper,
    without_torch_function,
)


class SummedTerms(PaddedTerms):
    """One for each distinct id, and then skipped ones that are zero. There are no sources or weights."""


def selected(terms: Terms, kept: Tensor) -> Terms:
    where = kept.nonzero().flatten()
    ids, sources, weights = (t if t is None else t[where] for t in terms[:3])
    return Terms(ids, sources, weights, terms.x[where] if sources is None else terms.x)


def concatenated(parts: Sequence[Terms], padded: bool = False) -> Terms:
    """Skipped terms are dropped, for which the host waits, unless the result may be `padded`."""
    if not padded:
        parts = [selected(p, p.ids != SKIPPED) if isinstance(p, PaddedTerms) else p for p in parts]  # type: ignore[arg-type]
    if len(parts) == 1:
        return parts[0]
    x, sources, weights = torch.cat([part.x for part in parts]), None, None
    if any(part.sources is not None for part in parts):
        starts = itertools.accumulate((len(part.x) for part in parts), initial=0)
        lists = [torch.arange(p.nnz, device=x.device) if p.sources is None else p.sources for p in parts]
        sources = torch.cat([ids + start for ids, start in zip(lists, starts, strict=False)])
    if any(part.weights is not None for part in parts):
        weights = torch.cat([x.new_ones(p.nnz) if p.weights is None else p.weights for p in parts])
    return Terms(torch.cat([part.ids for part in parts]), sources, weights, x)  # type: ignore[misc]


def summed(terms: Terms, rows: int, dtype: torch.dtype) -> tuple[Pattern, Tensor]:
    """Coalesced, and differentiable."""
    assert terms.ids is not None
    distinct, values = sum_terms([terms.ids], [rows], *terms[1:], dtype)
    return Pattern.coo(distinct, (rows,), True), values


class Pending:
    """Its terms come as tensors, or as spans of tensors that many tables share. Each gives the other."""

    __slots__ = ("_parts", "_spans", "device", "dtype", "rows", "width")

    def __init__(self, rows: int, dtype: torch.dtype, parts: tuple[Terms, ...]) -> None:
        self.rows, self.dtype, self.width, self.device = rows, dtype, parts[0].x.size(1), parts[0].x.device
        self._parts: tuple[Terms, ...] | None = parts
        self._spans: Sequence[Span] | None = None

    @staticmethod
    def of_spans(table: Tensor, spans: Sequence[Span]) -> "Pending":
        self = Pending.__new__(Pending)
        (self.rows, self.width), self.dtype, self.device = table.shape, table.dtype, table.device
        self._parts, self._spans = None, spans
        return self

    @property
    def parts(self) -> tuple[Terms, ...]:
        if self._parts is None:
            with torch.inference_mode(False):
                self._parts = tuple(span.terms() for span in self.spans)
        return self._parts

    @property
    def spans(self) -> Sequence[Span]:
        if self._spans is None:
            self._spans = [Span.of(part) for part in self.parts]
        return self._spans

    def __call__(self) -> tuple[Pattern, Tensor]:
        with torch.inference_mode(False):  # whoever looks first must not decide what kind of tensor it is
            return summed(concatenated(self.parts), self.rows, self.dtype)

    def emptied(self) -> "Pending":
        x = self.parts[0].x
        nothing = Terms(x.new_empty(0, dtype=torch.int64), None, None, x.new_empty((0, x.size(1))))
        return Pending(self.rows, self.dtype, (nothing,))

    @property
    def is_on_gpu(self) -> bool:
        return self.dtype in FLOATS and runs_triton(self.device)

    def padded_sums(self) -> SummedTerms:
        """On a GPU."""
        if len(self.parts) == 1 and isinstance(self.parts[0], SummedTerms):
            return self.parts[0]
        with torch.inference_mode(False):
            terms = concatenated(self.parts, padded=True)
            ids, sums = padded_sums(terms, self.rows, accumulation_dtype(self.dtype))
        return SummedTerms(ids, None, None, sums)

    def holding(self, *parts: Terms) -> "Pending":
        return Pending(self.rows, self.dtype, parts)

    def merged(self) -> "Pending":
        """One term for each distinct row. It stays in float32, so that many small steps still add up."""
        if self.is_on_gpu:
            return self.holding(self.padded_sums())
        pattern, values = summed(concatenated(self.parts), self.rows, accumulation_dtype(self.dtype))
        return Pending(self.rows, self.dtype, (Terms(pattern.indices[0], None, None, values),))


def pending_of(x: object) -> Pending | None:
    pending = x._contents.pending if isinstance(x, SparseTensor) else None
    return pending if isinstance(pending, Pending) else None


def pending_on_gpu(a: Any) -> Pending | None:
    """Of a gradient that may be worked on as it is."""
    pending = pending_of(a)
    return pending if pending and pending.is_on_gpu and not tracks_gradient(a) else None


def sums_of(a: Any) -> SummedTerms:
    """Of a gradient that is pending on a GPU. It keeps them in place of its terms."""
    pending = a._contents.pending = a._contents.pending.merged()
    return pending.parts[0]  # type: ignore[no-any-return]


def are_alike_and_pending(a: Any, b: Any) -> bool:
    if not (pending_of(a) and pending_of(b)) or tracks_gradient(a) or tracks_gradient(b):
        return False
    return bool((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device))


def hold(a: Any, pending: Pending) -> Tensor:
    """Overwrites `a`."""
    a._contents.defer(pending)
    count_as_written(a)
    return a  # type: ignore[no-any-return]


def _holding(contents: Contents, pending: Pending) -> SparseTensor:
    # With a table's strides, autograd takes it for the table's `.grad` without a copy.
    width = pending.width
    a = make_wrapper(SparseTensor, (pending.rows, width), pending.dtype, pending.device, (width, 1))
    a._contents = contents
    return a


def tensor_of(pending: Pending) -> SparseTensor:
    return _holding(Contents.deferred(pending), pending)


class UnreadGradients(NamedTuple):
    """Those of many tables, from one backward pass. Their Contents would cost more than their update.

    So each tensor has only `_unread`: this, and its number here. It gets Contents if anything asks for them.
    """

    spans: SpanColumns
    backward_pass: int

    def tensors(self, tables: Sequence[Tensor]) -> list[SparseTensor]:
        dtype, device = tables[0].dtype, tables[0].device
        gradients = make_matrix_wrappers(SparseTensor, [table.shape for table in tables], dtype, device)
        for number, gradient in enumerate(gradients):
            gradient._unread = self, number
        return gradients

    def contents(self, a: SparseTensor, number: int) -> Contents:
        with without_torch_function():
            contents = Contents.deferred(Pending.of_spans(a, self.spans[number]))
        contents.stored_in = self.backward_pass
        return contents


def unread_spans(gradients: Sequence[Tensor]) -> SpanColumns | None:
    """If they all belong to one UnreadGradients."""
    unread = [None if "_contents" in x else x.get("_unread") for x in map(vars, gradients)]
    if None in unread:
        return None
    sources, numbers = zip(*unread, strict=True)
    if len(set(map(id, sources))) > 1:
        return None
    spans: SpanColumns = sources[0].spans
    return spans if numbers == tuple(range(len(spans))) else spans.only(numbers)


def detached_if_pending(a: SparseTensor) -> SparseTensor | None:
    """Autograd detaches each table's gradient, and the way through the rules would double that cost."""
    contents = a._contents
    if type(contents.pending) is not Pending or torch.is_inference_mode_enabled():
        return None
    with without_torch_function():
        return None if a.is_inference() else _holding(contents, contents.pending)
