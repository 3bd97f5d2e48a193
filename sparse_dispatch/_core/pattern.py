"""Where a sparse tensor has entries.

Note [Entries]
Whatever the layout, a tensor is a list of entries: `coordinates()` gives their positions, and the values have
one row for each. Batch dimensions count as sparse ones. A batch of compressed matrices has one array of
offsets for the rows of all of them, so each may have its own number of entries. A block is a run of entries.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparse_dispatch._core.layout import COMPRESSED_DIM, COO, CSR, NAMES, TRANSPOSED, WITHOUT_BLOCKS, Format
from sparse_dispatch.lowering.kernels.axis import Axis, derived_from, strictly_increasing
from sparse_dispatch.lowering.kernels.ownership import axes_of, own, owned_with, unobserved
from sparse_dispatch.lowering.kernels.select import runs_cpp, runs_triton
from sparse_dispatch.lowering.kernels.streams import is_capturing
from sparse_dispatch.lowering.primitives.indices import (
    check_indices,
    claimed_offsets,
    compress_ids,
    expand_offsets,
    is_still_coalesced,
)
from sparse_dispatch.lowering.primitives.library import needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.torch_internals import is_readable, version_of

# The compiler passes a function, to learn whether its graph depends on the answer.
Claim = bool | Callable[[], bool]


T = TypeVar("T")
_ENTRY_LAYOUTS = {layout: NAMES[plain] for layout, plain in WITHOUT_BLOCKS.items()}
# A new object for each call of a rule, during which the user cannot write to borrowed indices.
current_call: ContextVar[object] = ContextVar("current_call", default=None)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.dtype == b.dtype and a.is_set_to(b))


def ravel(ids: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    flat = ids[0]
    for more, size in zip(ids[1:], shape[1:], strict=True):
        flat = flat * size + more
    return flat


def unravel(flat: Tensor, shape: Sequence[int]) -> list[Tensor]:
    ids = []
    for size in reversed(shape[1:]):
        size = torch.sym_max(size, 1)
        flat, rest = flat // size, flat
        ids.append(rest - flat * size)
    return [flat, *reversed(ids)] if shape else []


class Block(NamedTuple):
    rows: int
    columns: int
    by_column: bool = False  # the order of its entries, so that a transposition moves no data


@dataclass(frozen=True, eq=False)
class Pattern:
    """The index structure of the sparse dimensions. Tensors that differ only in values share one.

    For COO, `indices` has the ids in each dimension. For the other layouts it has those of the rows and of
    the columns, counted in blocks, with offsets for the one that is compressed. They may be borrowed, so what
    outlives a call is made from `owned`, `entries` or `coordinates`; see Note [Owned and borrowed indices].
    """

    layout: torch.layout
    shape: tuple[int, ...]
    indices: tuple[Tensor, ...]
    coalesced: Claim
    # COO's indices as the one matrix whose rows they are, if there is such a matrix.
    matrix: Tensor | None = None
    block: Block | None = None
    # Whether the compressed matrices of a batch are known to store equally many entries, as native ones do.
    even: bool = False
    borrowed: bool = False  # whether the user may write to the indices
    prepared_calls: dict[Hashable, Any] = field(default_factory=dict, init=False)  # see Note [Prepared calls]
    _known: dict[str, Any] = field(default_factory=dict, init=False)

    @staticmethod
    def coo(matrix: Tensor, shape: Sequence[int], coalesced: Claim) -> "Pattern":
        return Pattern(COO, tuple(shape), matrix.unbind(), coalesced, matrix)

    @staticmethod
    def compressed(
        layout: torch.layout,
        shape: Sequence[int],
        offsets: Tensor,
        ids: Tensor,
        coalesced: Claim = True,
        block: Block | None = None,
        even: bool = False,
    ) -> "Pattern":
        indices = (ids, offsets) if COMPRESSED_DIM[layout] else (offsets, ids)
        return Pattern(layout, tuple(shape), indices, coalesced, None, block, even)

    @staticmethod
    def from_parts(
        layout: str,
        shape: Sequence[int],
        parts: Sequence[Tensor],
        coalesced: Claim,
        block: Block | None,
        even: bool = False,
    ) -> "Pattern":
        """The inverse of `index_parts`."""
        if parts[0].dim() == 2:
            return Pattern.coo(parts[0], shape, coalesced)
        return Pattern(
            getattr(torch, f"sparse_{layout}"), tuple(shape), tuple(parts), coalesced, None, block, even
        )

    @staticmethod
    def from_sorted(layout: torch.layout, shape: Sequence[int], ids: Sequence[Tensor]) -> "Pattern":
        """COO or CSR, from distinct positions in row-major order."""
        if layout == COO:
            return Pattern(COO, tuple(shape), tuple(ids), True)
        offsets = compress_ids(ravel(ids[:-1], shape[:-1]), math.prod(shape[:-1]))
        return Pattern.compressed(layout, shape, offsets, ids[-1])

    def checked(self, wait: bool = True) -> "Pattern":
        """For a user's indices. Raises if they are malformed, and drops a false claim to be coalesced.

        If the host is not to `wait` for a GPU, the device asserts, and the claim is tested when it is read.
        """
        claimed, sizes = self.was_coalesced, self._index_sizes
        if not sizes:
            return dataclasses.replace(self, coalesced=claimed and self.nnz < 2)
        if not wait and runs_triton(self.device):
            axes_of(self.indices, sizes, self.compressed_dim)
            return self._borrowed(claimed and (lambda: self.checked().is_coalesced))
        return self._borrowed(check_indices(self.indices, sizes, self.compressed_dim, claimed))

    def _borrowed(self, claim: Claim) -> "Pattern":
        return Pattern(self.layout, self.shape, self.indices, claim, self.matrix, self.block, self.even, True)

    def handed_out(self) -> "Pattern":
        """Borrowed, on indices that the user may have. Owned ones may be shared, so they are copied."""
        if self.borrowed or not (self.indices and all(map(is_readable, self.indices))):
            return self
        return unobserved(self._cloned, self.device)._borrowed(self.coalesced)

    def _cloned(self) -> "Pattern":
        if self.layout == COO:
            return Pattern.coo(torch.stack(self.indices).long(), self.shape, self.coalesced)
        return self.mapped(Tensor.clone)

    def axes(self) -> list[Axis]:
        """Borrowed indices are read once for each call of a rule."""
        known, call = self._known, current_call.get()
        if (axes := known.get("axes")) and call is not None and known["call"] is call:
            return axes  # type: ignore[no-any-return]
        may_hold = axes and self.borrowed and runs_cpp(self.indices[0])
        if not (may_hold and all(map(Axis.holds, axes, self.indices))):  # type: ignore[arg-type]
            axes = unobserved(
                lambda: axes_of(self.indices, self._index_sizes, self.compressed_dim), self.device
            )
        known.update(axes=axes, call=call)
        return axes  # type: ignore[return-value]

    def _from_axes(self, name: str, compute: Callable[[list[Axis]], T]) -> T:
        """compute(axes), remembered for as long as the indices stay as they are."""
        axes, last = self.axes(), self._known.get(name)
        if last is None or last[0] != axes:
            last = self._known[name] = axes, unobserved(lambda: compute(axes), self.device)
        return last[1]

    @property
    def is_in_memory(self) -> bool:
        """Whether it has indices whose contents stay as they are, unless the user writes to them."""
        if (device := self._known.get("device")) is None:
            if not (self.indices and all(map(is_readable, self.indices))):
                return False
            device = self._known["device"] = self.device
        return not is_capturing(device)

    def _copy(self, axes: list[Axis]) -> "Pattern":
        """In the same dtypes. On the CPU, equal indices give the same memory."""
        if self.matrix is None:
            matrix, arrays = (
                None,
                [axis.stored_as(t.dtype) for axis, t in zip(axes, self.indices, strict=True)],
            )
        else:
            matrix = derived_from(axes, "matrix", lambda: torch.stack([axis.ids for axis in axes]).long())
            arrays = list(matrix.unbind())
        indices = tuple(map(owned_with, axes, arrays))
        copy = Pattern(self.layout, self.shape, indices, self.is_coalesced, matrix, self.block, self.even)
        copy._known["origin"] = self._known.setdefault("identity", object()), *map(version_of, self.indices)
        return copy

    def has_origin_of(self, other: "Pattern") -> bool:
        """Whether both are copies of one borrowed pattern, with no write between them that torch counted."""
        return "origin" in self._known and self._known["origin"] == other._known.get("origin")

    def owned(self) -> "Pattern":
        """The entries as they are now, on indices that nothing will write to."""
        if not self.is_in_memory:  # the replays of a CUDA graph write to what its capture made
            return self._borrowed(self.coalesced) if self.indices and is_capturing(self.device) else self
        if self.borrowed:
            return self._from_axes("owned", self._copy)
        for t in self.indices:
            own(t)
        return self

    def _lasting_indices(self) -> tuple[Tensor, ...]:
        """Of either dtype."""
        if not (self.borrowed and self.is_in_memory):
            return self.indices
        return self._from_axes("narrow", lambda axes: tuple(map(owned_with, axes)))

    @property
    def _index_sizes(self) -> tuple[int, ...]:
        if self.layout == COO:
            return self.shape
        return (math.prod(self.compressed_shape), self.plain_size)[:: -1 if self.compressed_dim else 1]

    @property
    def was_coalesced(self) -> bool:
        """The claim as it was made, for what no value depends on."""
        return self.coalesced() if callable(self.coalesced) else self.coalesced

    @property
    def is_coalesced(self) -> bool:
        """Whether the entries are known to be distinct and in the layout's order."""
        if not (self.was_coalesced and self.borrowed):
            return self.was_coalesced
        if self.is_in_memory and runs_cpp(self.indices[0]):  # only the CPU can tell without a wait
            step = -1 if self.compressed_dim else 1
            return self._from_axes("coalesced", lambda axes: strictly_increasing(axes[::step]))
        return True

    @property
    def claim_for_copies(self) -> Claim:
        """As `is_coalesced`, but a graph does not come to depend on it."""
        return self.is_coalesced if self.borrowed and self.coalesced is True else self.coalesced

    def part_of(self, whole: "Pattern") -> "Pattern":
        """With the claim of the pattern whose rows it has. Only these are read, to see if it still holds."""
        claim = whole.coalesced
        if claim is True and whole.borrowed:
            claim = is_still_coalesced(self.indices, self._index_sizes, self.compressed_dim)
        return Pattern(self.layout, self.shape, self.indices, claim, None, self.block, self.even)

    @property
    def is_row_major(self) -> bool:
        return self.layout in (COO, CSR) and self.is_coalesced

    @property
    def format(self) -> Format:
        return Format(self.layout, self.block and self.block[:2])

    @property
    def compressed_dim(self) -> int | None:
        """Its place in `indices`."""
        return COMPRESSED_DIM[self.layout]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return () if self.layout == COO else self.shape[:-2]

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape, counted in blocks."""
        if self.block is None:
            return self.shape
        return (*self.shape[:-2], self.shape[-2] // self.block.rows, self.shape[-1] // self.block.columns)

    @property
    def compressed_shape(self) -> tuple[int, ...]:
        """The shape of the compressed rows or columns."""
        return (*self.shape[:-2], self.grid[-1 if self.compressed_dim else -2])

    @property
    def plain_size(self) -> int:
        return self.grid[-2 if self.compressed_dim else -1]

    @property
    def offsets(self) -> Tensor:
        return self.indices[1 if self.compressed_dim else 0]

    @property
    def plain_ids(self) -> Tensor:
        return self.indices[0 if self.compressed_dim else 1]

    @cached_property
    def index_count(self) -> int:
        """The stored blocks, or entries if there are no blocks."""
        if self.matrix is not None:
            return self.matrix.size(1)
        return self.indices[1 if self.compressed_dim == 0 else 0].size(0)

    @property
    def block_area(self) -> int:
        return self.block.rows * self.block.columns if self.block else 1

    @property
    def nnz(self) -> int:
        return self.index_count * self.block_area

    @property
    def index_parts(self) -> tuple[Tensor, ...]:
        return self.indices if self.matrix is None else (self.matrix,)

    @cached_property
    def index_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(t.dtype for t in self.index_parts)

    @cached_property
    def is_contiguous(self) -> bool:
        return all(t.is_contiguous() for t in self.index_parts)

    @property
    def device(self) -> torch.device:
        return self.index_parts[0].device

    @property
    def entries(self) -> Entries:
        """Of a matrix, for the primitives."""
        row, col = self.coordinates() if self.block else self._lasting_indices()
        return Entries(row, col) if self.block else self._by_rows(Entries(row, col, NAMES[self.layout]))

    def _by_rows(self, entries: Entries) -> Entries:
        """A GPU cannot look whether COO is sorted, so it gets the rows of a coalesced pattern as offsets."""
        if self.layout != COO or self.coalesced is not True or not runs_triton(self.device):
            return entries
        return Entries(claimed_offsets(entries.row, self.shape[0]), entries.col, "csr")  # type: ignore[arg-type]

    def stored_entries(self, *operands: Tensor | None) -> Entries:
        """Of a matrix, counted in blocks. Borrowed ones are copied only if backward will read them."""
        row, col = self._lasting_indices() if operands and needs_autograd(*operands) else self.indices
        return self._by_rows(Entries(row, col, _ENTRY_LAYOUTS[self.layout]))

    def entries_along(self, dim: int) -> Entries:
        """The matrix that sends each entry to its id in `dim`."""
        if self.block or self.batch_shape:
            return Entries(self.ids(dim), None)
        entries = Entries(self._lasting_indices()[dim], None, "csr" if dim == self.compressed_dim else "coo")
        return entries if dim else self._by_rows(entries)

    def rebatched(self, shape: Sequence[int]) -> "Pattern":
        """The same matrices in a batch of another shape. A single matrix makes an even batch."""
        return dataclasses.replace(self, shape=tuple(shape), even=self.even or not self.batch_shape)

    def of_blocks(self) -> "Pattern":
        """With one entry for each block."""
        return dataclasses.replace(self, layout=WITHOUT_BLOCKS[self.layout], shape=self.grid, block=None)

    def with_blocks_of(self, other: "Pattern") -> "Pattern":
        """The inverse of `of_blocks`."""
        if other.block is None:
            return self
        shape = (*self.shape[:-2], self.shape[-2] * other.block.rows, self.shape[-1] * other.block.columns)
        return dataclasses.replace(self, layout=other.layout, shape=shape, block=other.block)

    def ids(self, dim: int) -> Tensor:
        """Each entry's coordinate in `dim`, as int64."""
        if self.block or self.batch_shape or dim == self.compressed_dim:
            return self.coordinates()[dim]
        return (self.owned() if self.borrowed else self).indices[dim].long()

    def coordinates(self) -> list[Tensor]:
        if self.layout == COO:
            return [t.long() for t in (self.owned() if self.borrowed else self).indices]
        offsets, plain = self._lasting_indices()[:: -1 if self.compressed_dim else 1]
        *batch, major = unravel(expand_offsets(offsets, self.index_count), self.compressed_shape)
        row, col = (plain.long(), major) if self.compressed_dim else (major, plain.long())
        if self.block is None:
            return [*batch, row, col]
        rows, columns, by_column = self.block
        k = torch.arange(rows * columns, device=self.device)
        down, across = (k % rows, k // rows) if by_column else (k // columns, k % columns)
        ids = [t[:, None].expand(-1, rows * columns) for t in batch]
        return [t.flatten() for t in (*ids, row[:, None] * rows + down, col[:, None] * columns + across)]

    def index_matrix(self) -> Tensor:
        matrix = self.owned().matrix if self.borrowed and self.matrix is not None else self.matrix
        return torch.stack(self.coordinates()) if matrix is None else matrix

    def permuted(self, dims: Sequence[int]) -> "Pattern":
        """A compressed layout can only swap its rows and columns."""
        if list(dims) == sorted(dims):
            return self
        key = f"permuted to {list(dims)}"  # kept, with the calls that are prepared on it
        if key not in self._known:
            self._known[key] = self._permuted(dims)
        return self._known[key]  # type: ignore[no-any-return]

    def _permuted(self, dims: Sequence[int]) -> "Pattern":
        shape = tuple(self.shape[dim] for dim in dims)
        if self.layout == COO:
            return Pattern(
                COO, shape, tuple(self.indices[dim] for dim in dims), False, borrowed=self.borrowed
            )
        block = self.block and Block(self.block.columns, self.block.rows, not self.block.by_column)
        return Pattern(
            TRANSPOSED[self.layout],
            shape,
            self.indices[::-1],
            self.coalesced,
            None,
            block,
            self.even,
            self.borrowed,
        )

    def mapped(self, copy: Callable[[Tensor], Tensor]) -> "Pattern":
        """On copies of the indices, which are not borrowed."""
        if self.matrix is not None:
            return Pattern.coo(copy(self.matrix), self.shape, self.coalesced)
        return dataclasses.replace(self, indices=tuple(map(copy, self.indices)), borrowed=False)

    def to(self, device: torch.device) -> "Pattern":
        return self if device == self.device else self.mapped(lambda t: t.to(device))

    def same_as(self, other: "Pattern") -> bool:
        """True only if the two are known to be equal. Borrowed indices may be compared with their copy."""
        if self is other:
            return True
        if (self.layout, self.block) != (other.layout, other.block) or len(self.shape) != len(other.shape):
            return False
        if self.indices and all(map(operator.is_, self.indices, other.indices)):
            return self.shape == other.shape
        if not (self.is_in_memory and other.is_in_memory):
            return False
        if (self.shape, self.index_count, self.device) != (other.shape, other.index_count, other.device):
            return False
        if all(map(_share_memory, self.indices, other.indices)):
            return True
        may_be_a_copy = (self.borrowed or other.borrowed) and not runs_triton(self.device)
        return may_be_a_copy and self.axes() == other.axes()
