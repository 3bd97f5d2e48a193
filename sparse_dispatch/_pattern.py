"""Where a sparse tensor has entries."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sparse_dispatch._layout import COMPRESSED_DIM, COO, NAMES, TRANSPOSED
from sparse_dispatch.lowering.primitives.indices import check_indices, compress_ids, expand_offsets
from sparse_dispatch.lowering.primitives.matrix import Entries


@dataclass(frozen=True, eq=False)
class Pattern:
    """The index structure of the sparse dimensions. Tensors that differ only in values share one.

    `indices` has one 1-D tensor for each dimension in `shape`: the entries' ids, or offsets for the dimension
    that the layout compresses. So a transposition moves no data. What kernels derive from the indices is
    cached with those tensors; see Note [Kernels read checked copies].
    """

    layout: torch.layout
    shape: tuple[int, ...]
    indices: tuple[Tensor, ...]
    # The compiler passes a function, to learn whether its graph depends on the answer.
    coalesced: bool | Callable[[], bool]
    # COO's indices as the one matrix whose rows they are, if there is such a matrix.
    matrix: Tensor | None = None

    @staticmethod
    def coo(matrix: Tensor, shape: Sequence[int], coalesced: bool | Callable[[], bool]) -> "Pattern":
        return Pattern(COO, tuple(shape), matrix.unbind(), coalesced, matrix)

    @staticmethod
    def from_sorted(layout: torch.layout, shape: Sequence[int], ids: Sequence[Tensor]) -> "Pattern":
        """From distinct positions that are already in the layout's order."""
        dim = COMPRESSED_DIM[layout]
        indices = [compress_ids(t, shape[d]) if d == dim else t for d, t in enumerate(ids)]
        return Pattern(layout, tuple(shape), tuple(indices), True)

    def checked(self) -> "Pattern":
        """Raises if the indices are malformed, and drops a false claim that they are coalesced."""
        claimed = self.is_coalesced
        holds = check_indices(self.indices, self.shape, self.compressed_dim, claimed)
        return self if holds == claimed else dataclasses.replace(self, coalesced=False)

    @property
    def is_coalesced(self) -> bool:
        """Whether the entries are known to be distinct and in the layout's order."""
        return self.coalesced() if callable(self.coalesced) else self.coalesced

    @property
    def compressed_dim(self) -> int | None:
        return COMPRESSED_DIM[self.layout]

    @property
    def nnz(self) -> int:
        return self.indices[1 if self.compressed_dim == 0 else 0].size(0)

    @property
    def entries(self) -> Entries:
        """Of a matrix, for the primitives."""
        row, col = self.indices
        return Entries(row, col, NAMES[self.layout])

    def entries_along(self, dim: int) -> Entries:
        """The matrix that sends each entry to its id in `dim`."""
        return Entries(self.indices[dim], None, "csr" if dim == self.compressed_dim else "coo")

    def ids(self, dim: int) -> Tensor:
        """Each entry's coordinate in `dim`, as int64."""
        if dim == self.compressed_dim:
            ids: Tensor = expand_offsets(self.indices[dim], self.nnz)
            return ids
        return self.indices[dim].long()

    def coordinates(self) -> list[Tensor]:
        return [self.ids(dim) for dim in range(len(self.shape))]

    def index_matrix(self) -> Tensor:
        return torch.stack(self.coordinates()) if self.matrix is None else self.matrix

    def permuted(self, dims: Sequence[int]) -> "Pattern":
        if list(dims) == sorted(dims):
            return self
        return Pattern(
            TRANSPOSED[self.layout],
            tuple(self.shape[dim] for dim in dims),
            tuple(self.indices[dim] for dim in dims),
            False if self.layout == COO else self.coalesced,
        )

    def to(self, device: torch.device) -> "Pattern":
        if device == self.indices[0].device:
            return self
        if self.matrix is not None:
            return Pattern.coo(self.matrix.to(device), self.shape, self.coalesced)
        return dataclasses.replace(self, indices=tuple(t.to(device) for t in self.indices))

    def same_as(self, other: "Pattern") -> bool:
        """True only if the two are known to be equal without comparing indices."""
        return self is other or (
            self.layout == other.layout
            and len(self.indices) == len(other.indices)
            and all(mine is theirs for mine, theirs in zip(self.indices, other.indices, strict=True))
            and self.shape == other.shape
        )
