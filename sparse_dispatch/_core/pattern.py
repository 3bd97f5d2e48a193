"""Where a sparse tensor has entries.

Note [Entries]
Whatever the layout, a tensor is a list of entries: `coordinates()` gives their positions, and the values have
one row for each. Batch dimensions count as sparse ones. A batch of compressed matrices has one array of
offsets for the rows of all of them, so each may have its own number of entries. A block is a run of entries.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.layout import COMPRESSED_DIM, COO, CSR, NAMES, TRANSPOSED, WITHOUT_BLOCKS, Format
from sparse_dispatch.lowering.kernels.axis import axes_of
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.indices import (
    check_indices,
    compress_ids,
    expand_offsets,
    is_still_coalesced,
)
from sparse_dispatch.lowering.primitives.matrix import Entries

# The compiler passes a function, to learn whether its graph depends on the answer.
Claim = bool | Callable[[], bool]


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
    the columns, counted in blocks, with offsets for the one that is compressed. What kernels derive from the
    indices is cached with those tensors; see Note [Kernels read checked copies].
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
        """Raises if the indices are malformed, and drops a false claim that they are coalesced.

        If the host is not to `wait` for a GPU, the device asserts, and the claim is tested when it is read.
        """
        claimed, sizes = self.was_coalesced, self._index_sizes
        if not sizes:
            return dataclasses.replace(self, coalesced=claimed and self.nnz < 2)
        if not wait and runs_triton(self.device):
            axes_of(self.indices, sizes, self.compressed_dim)
            return dataclasses.replace(self, coalesced=claimed and (lambda: self.checked().is_coalesced))
        holds = check_indices(self.indices, sizes, self.compressed_dim, claimed)
        return self if holds == claimed else dataclasses.replace(self, coalesced=False)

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
        """Whether the entries are known to be distinct and in the layout's order. It reads the indices."""
        return self.was_coalesced and is_still_coalesced(self.indices, self._index_sizes, self.compressed_dim)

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

    @property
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

    @property
    def device(self) -> torch.device:
        return self.index_parts[0].device

    @property
    def entries(self) -> Entries:
        """Of a matrix, for the primitives."""
        row, col = self.coordinates() if self.block else self.indices
        return Entries(row, col, "coo" if self.block else NAMES[self.layout])

    def entries_along(self, dim: int) -> Entries:
        """The matrix that sends each entry to its id in `dim`."""
        if self.block or self.batch_shape:
            return Entries(self.ids(dim), None)
        return Entries(self.indices[dim], None, "csr" if dim == self.compressed_dim else "coo")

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
        return self.indices[dim].long()

    def coordinates(self) -> list[Tensor]:
        if self.layout == COO:
            return [t.long() for t in self.indices]
        *batch, major = unravel(expand_offsets(self.offsets, self.index_count), self.compressed_shape)
        row, col = (self.plain_ids.long(), major) if self.compressed_dim else (major, self.plain_ids.long())
        if self.block is None:
            return [*batch, row, col]
        rows, columns, by_column = self.block
        k = torch.arange(rows * columns, device=self.device)
        down, across = (k % rows, k // rows) if by_column else (k // columns, k % columns)
        ids = [t[:, None].expand(-1, rows * columns) for t in batch]
        return [t.flatten() for t in (*ids, row[:, None] * rows + down, col[:, None] * columns + across)]

    def index_matrix(self) -> Tensor:
        return torch.stack(self.coordinates()) if self.matrix is None else self.matrix

    def permuted(self, dims: Sequence[int]) -> "Pattern":
        """A compressed layout can only swap its rows and columns."""
        if list(dims) == sorted(dims):
            return self
        shape = tuple(self.shape[dim] for dim in dims)
        if self.layout == COO:
            return Pattern(COO, shape, tuple(self.indices[dim] for dim in dims), False)
        block = self.block and Block(self.block.columns, self.block.rows, not self.block.by_column)
        return Pattern(
            TRANSPOSED[self.layout], shape, self.indices[::-1], self.coalesced, None, block, self.even
        )

    def mapped(self, copy: Callable[[Tensor], Tensor]) -> "Pattern":
        if self.matrix is not None:
            return Pattern.coo(copy(self.matrix), self.shape, self.coalesced)
        return dataclasses.replace(self, indices=tuple(map(copy, self.indices)))

    def to(self, device: torch.device) -> "Pattern":
        return self if device == self.device else self.mapped(lambda t: t.to(device))

    def same_as(self, other: "Pattern") -> bool:
        """True only if the two are known to be equal without comparing indices."""
        return self is other or (
            (self.layout, self.block) == (other.layout, other.block)
            and len(self.indices) == len(other.indices) > 0
            and all(mine is theirs for mine, theirs in zip(self.indices, other.indices, strict=True))
            and self.shape == other.shape
        )
