"""A sparse tensor of any layout as it travels: sorted, distinct keys, with a row of values for each."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.entries import in_format, zero_ids
from sparse_dispatch._core.inplace import overwrite
from sparse_dispatch._core.layout import COO, NAMES, WITHOUT_BLOCKS, Format
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.native import unwrap_tensor
from sparse_dispatch._core.pattern import Block, Pattern, ravel, unravel
from sparse_dispatch._core.table_gradient import SummedTerms, concatenated, pending_of, summed
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed._messages import Part
from sparse_dispatch.lowering.dtypes import accumulation_dtype, index_dtype, name_of
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.primitives.sum_terms import padded_sums, sum_terms
from sparse_dispatch.lowering.torch_internals import count_as_written


class Rows(NamedTuple):
    keys: Tensor  # a column for each entry; it has one number, unless 64 bits cannot count the positions
    values: Tensor

    def first(self, count: int) -> "Rows":
        return self if count == len(self.values) else Rows(self.keys[:, :count], self.values[:count])


@dataclasses.dataclass(frozen=True)
class Form:
    """All but the entries of a tensor: what the ranks must agree on. A dense tensor has no `format`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    wire: torch.dtype  # the dtype in which values travel
    format: Format | None
    sparse_dims: int

    @staticmethod
    def of(x: Tensor, wire: torch.dtype | None = None) -> "Form":
        """Of a dense tensor or a SparseTensor."""
        if not isinstance(x, SparseTensor):
            return shared_form(tuple(x.shape), x.dtype, wire or x.dtype, None, 0)
        layout = (Format(), 1) if pending_of(x) else (x._pattern.format, x._sparse_dims)
        return shared_form(tuple(x.shape), x.dtype, wire or x.dtype, *layout)

    def __str__(self) -> str:
        layout = "dense" if self.format is None else NAMES[self.format.layout]
        details = [f"shape {self.shape}", f"dtype {name_of(self.dtype)}", f"layout {layout}"]
        details += [f"{self.sparse_dims} sparse dimensions"] * (self.format is not None)
        details += [f"blocks {self.blocksize}"] * bool(self.blocksize)
        details += [f"communication dtype {name_of(self.wire)}"] * (self.wire != self.dtype)
        return ", ".join(details)

    @cached_property
    def blocksize(self) -> tuple[int, ...]:
        return (self.format and self.format.blocksize) or ()

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The sparse dimensions, counted in blocks."""
        sides = (1,) * (self.sparse_dims - len(self.blocksize)) + self.blocksize
        return tuple(size // side for size, side in zip(self.shape, sides, strict=False))

    @cached_property
    def positions(self) -> int:
        return math.prod(self.grid)

    @cached_property
    def key_sizes(self) -> tuple[int, ...]:
        return (self.positions,) if self.positions < 2**63 else self.grid

    @cached_property
    def key_dtype(self) -> torch.dtype:
        return index_dtype(max(self.key_sizes))

    @cached_property
    def width(self) -> int:
        return math.prod((*self.blocksize, *self.shape[self.sparse_dims :]))

    def parts(self, count: int) -> list[Part]:
        return [Part((len(self.key_sizes), count), self.key_dtype), Part((count, self.width), self.wire)]

    def no_rows(self, device: torch.device) -> Rows:
        return Rows(*(torch.empty(part.shape, dtype=part.dtype, device=device) for part in self.parts(0)))


shared_form: Callable[..., Form] = lru_cache(maxsize=1024)(Form)  # so that its properties are computed once


def _stacked(matrices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """One matrix that has all their rows, and where those are in it. They are views of one message.

    Copying them together would take as long as adding them. So the matrix is a view as well, whose rows
    overlap in order that one starts wherever one of theirs does.
    """
    first, width = matrices[0], matrices[0].size(1)
    spans = [(x.storage_offset(), x.storage_offset() + x.numel()) for x in matrices if len(x)]
    if not (spans and width):
        return torch.cat(list(matrices)), torch.arange(sum(map(len, matrices)), device=first.device)
    step = math.gcd(width, *(start for start, _ in spans))
    places = [
        torch.arange(start // step, end // step, width // step, device=first.device) for start, end in spans
    ]
    count = (max(end for _, end in spans) - width) // step + 1
    return first.as_strided((count, width), (step, 1), 0), torch.cat(places)


def _together(lists: Sequence[Rows]) -> tuple[Tensor, Tensor | None, Tensor]:
    """The keys of one list or of those in one message, and where their values are in a matrix."""
    if len(lists) == 1:
        return lists[0].keys, None, lists[0].values
    values, places = _stacked([rows.values for rows in lists])
    return torch.cat([rows.keys for rows in lists], 1), places, values


def merged(lists: Sequence[Rows], form: Form, dtype: torch.dtype, divisor: float = 1) -> Rows:
    """The sum of one list, or of those in one message. Terms add in the order given, on every rank alike."""
    keys, places, values = _together(lists)
    return Rows(*sum_terms(keys.unbind(), form.key_sizes, places, None, values, dtype, divisor))


def merged_on_gpu(lists: Sequence[Rows], form: Form, divisor: float) -> SummedTerms:
    """As `merged`, for the gradient of a table, with no wait; see Note [Pending gradients]."""
    keys, places, values = _together(lists)
    terms = Terms(keys[0].long(), places, None, values)
    ids, sums = padded_sums(terms, form.positions, accumulation_dtype(form.dtype, form.wire))
    return SummedTerms(ids, None, None, sums if divisor == 1 else sums.div_(divisor))


def padded_rows(sums: SummedTerms, form: Form) -> tuple[Rows, Tensor]:
    """And how many of them are no padding."""
    ids: Any = sums.ids
    return Rows(ids.to(form.key_dtype).unsqueeze(0), sums.x.to(form.wire)), (ids != SKIPPED).sum()


def _without_blocks(pattern: Pattern, values: Tensor) -> tuple[Pattern, Tensor]:
    """Each block becomes one entry, whose values are by rows."""
    if pattern.block is None:
        return pattern, values
    rows, columns, by_column = pattern.block
    blocks = values.unflatten(0, (pattern.index_count, *((columns, rows) if by_column else (rows, columns))))
    return pattern.of_blocks(), blocks.transpose(1, 2) if by_column else blocks


def rows_of(a: SparseTensor, form: Form) -> Rows:
    """Ready to be sent. It may share memory with `a`."""
    assert form.format is not None
    if (pending := pending_of(a)) and form.sparse_dims == 1:
        pattern, values = summed(concatenated(pending.parts), pending.rows, form.wire)
    else:
        a = in_format(with_sparse_dims(a, form.sparse_dims), form.format)
        pattern, values = _without_blocks(a._pattern, a._stored)
    ids = pattern.coordinates() or [zero_ids(values)]
    keys = torch.stack(ids) if len(form.key_sizes) > 1 else ravel(ids, form.grid or (1,)).unsqueeze(0)
    rows = Rows(keys, values.reshape(len(values), form.width))
    if not pattern.is_row_major:
        rows = merged([rows], form, form.wire)
    return Rows(rows.keys.to(form.key_dtype), rows.values.to(form.wire))


def tensor_of(rows: Rows, form: Form) -> SparseTensor:
    assert form.format is not None
    keys, grid, dense = rows.keys.long(), form.grid, form.shape[form.sparse_dims :]
    if len(keys) != len(grid):
        keys = torch.stack(unravel(keys[0], grid)) if grid else keys[:0]
    values = rows.values.to(form.dtype).view(keys.size(1), *form.blocksize, *dense)
    a = in_format(
        from_values(Pattern.coo(keys, grid, True), values), Format(WITHOUT_BLOCKS[form.format.layout])
    )
    if form.format.blocksize is None:
        return a
    blocked = dataclasses.replace(
        a._pattern,
        layout=form.format.layout,
        shape=form.shape[: form.sparse_dims],
        block=Block(*form.format.blocksize),
    )
    return from_values(blocked, a._stored.flatten(0, 2))


def _has_entries_of(a: SparseTensor, other: SparseTensor) -> bool:
    mine, theirs = a._pattern, other._pattern
    if (mine.nnz, mine.block) != (theirs.nnz, theirs.block) or not (mine.is_coalesced and mine.indices):
        return False
    return all(map(torch.equal, mine.indices, theirs.indices))


def assign(target: Any, result: SparseTensor) -> None:
    """Gives a native or wrapped tensor of the same form the entries of `result`, which is used up."""
    if not isinstance(target, SparseTensor):
        native = unwrap_tensor(result)
        # Setting `data` copies nothing, but only COO can take another tensor's.
        target.data = (
            native if target.layout == COO else target.detach().resize_as_sparse_(native).copy_(native)
        )
        count_as_written(target)
        return
    contents = target._contents
    if contents.root is not contents:
        with torch.no_grad():
            overwrite("a collective", target, result)
    elif not pending_of(target) and target._stored.is_contiguous() and _has_entries_of(target, result):
        contents.values.copy_(result._stored)  # what was derived from the pattern stays good
    else:
        contents.pattern, contents.values, contents.pending = result._pattern, result._stored, None
    count_as_written(target)
