"""Terms by address, for launchers that take many tables: a view for each would cost more than its update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparse_dispatch.lowering.ir.updates import Scalar, Terms, Update
from sparse_dispatch.lowering.kernels.memory import as_rows

WIDEST = 1024  # of the rows that a GPU updates together, as a tile holds them whole


class PaddedTerms(Terms):
    """Some of the ids may be SKIPPED."""


class Span(NamedTuple):
    """It starts with the addresses of Terms, or 0. They lie in `whole`, whose lists are contiguous."""

    ids: int
    sources: int
    weights: int
    x: int
    x_stride: int
    x_rows: int
    nnz: int
    width: int
    whole: Terms

    @staticmethod
    def of(terms: Terms) -> "Span":
        ids, sources, weights, x = terms
        (x_rows, width), lists = (
            x.shape,
            [t if t is None else t.contiguous() for t in (ids, sources, weights)],
        )
        x = x.contiguous() if width == 1 else as_rows(x)
        whole = tuple.__new__(type(terms), (*lists, x))
        addresses = [0 if t is None else t.data_ptr() for t in whole]
        return tuple.__new__(Span, (*addresses, x.stride(0), x_rows, terms.nnz, width, whole))

    def terms(self) -> Terms:
        def view(whole: Tensor, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
            skipped = (address - whole.data_ptr()) // whole.itemsize
            return whole.as_strided(shape, strides, whole.storage_offset() + skipped)

        ids, sources, weights, x = self.whole
        assert ids is not None
        return type(self.whole)(
            view(ids, self.ids, (self.nnz,), (1,)),
            view(sources, self.sources, (self.nnz,), (1,))
            if self.has_sources and sources is not None
            else None,
            None if weights is None else view(weights, self.weights, (self.nnz,), (1,)),
            view(x, self.x, (self.x_rows, self.width), (self.x_stride, 1)),
        )

    @property
    def has_sources(self) -> bool:
        return bool(self.sources) or self.x_rows != self.nnz  # an empty list has no address


class SpanColumns(Sequence[Sequence[Span]]):
    """One span for each of many tables, in one `whole`. It holds a list for each of their other fields."""

    def __init__(self, columns: Sequence[Sequence[int]], whole: Terms) -> None:
        self.columns, self.whole = columns, whole

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, number: Any) -> Any:
        return [tuple.__new__(Span, (*[column[number] for column in self.columns], self.whole))]

    def only(self, numbers: Sequence[int]) -> "SpanColumns":
        return SpanColumns([list(map(column.__getitem__, numbers)) for column in self.columns], self.whole)


class SpanUpdates(NamedTuple):
    """Updates of rows, in contiguous tables of one device that are alike in all but their sizes."""

    spans: Sequence[Sequence[Span]]  # of each update. Only a GPU takes several: of one `whole`, up to WIDEST
    tables: Sequence[Tensor]  # those of one update after another
    scalars: Sequence[Sequence[Scalar]]
    skip: Tensor | None = None
    seeds: Sequence[int] | None = None

    @property
    def stride(self) -> int:
        """The number of tables in an update."""
        return len(self.tables) // len(self.spans)

    def update(self, number: int) -> Update:
        """If it has one span."""
        (span,), stride, seed = self.spans[number], self.stride, self.seeds[number] if self.seeds else None
        tables = self.tables[number * stride : (number + 1) * stride]
        return Update(span.terms(), tables, self.scalars[number], seed, self.skip)

    def only(self, numbers: Sequence[int]) -> "SpanUpdates":
        (spans, tables, scalars, skip, seeds), stride = self, self.stride
        return SpanUpdates(
            spans.only(numbers) if isinstance(spans, SpanColumns) else [spans[i] for i in numbers],
            [table for i in numbers for table in tables[i * stride : (i + 1) * stride]],
            [scalars[i] for i in numbers],
            skip,
            seeds and [seeds[i] for i in numbers],
        )
