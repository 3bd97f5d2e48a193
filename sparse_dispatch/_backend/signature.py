"""All that a compiled graph fixes about a sparse input, apart from sizes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._backend.parts import index_parts
from sparse_dispatch._layout import COMPRESSED_DIM, COO, CSR, is_sparse
from sparse_dispatch._native import contents_of, why_unsupported
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.torch_internals import without_torch_function


class Signature(NamedTuple):
    kind: type
    layout: torch.layout
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    rank: int
    sparse_dims: int
    index_dtypes: tuple[torch.dtype, ...]
    has_index_matrix: bool

    @staticmethod
    def of(x: Tensor) -> "Signature | None":
        if isinstance(x, SparseTensor):
            pattern = x._pattern
            indices = (
                len(pattern.shape),
                tuple(t.dtype for t in index_parts(pattern)),
                pattern.matrix is not None,
            )
        elif not is_sparse(x) or why_unsupported(x):
            return None
        elif x.layout == COO:
            indices = x.sparse_dim(), (torch.int64,), True
        else:
            row, col = (
                (x.crow_indices(), x.col_indices())
                if x.layout == CSR
                else (x.row_indices(), x.ccol_indices())
            )
            indices = 2, (row.dtype, col.dtype), False
        with without_torch_function():
            layout = x._pattern.layout if isinstance(x, SparseTensor) else x.layout
            return Signature(type(x), layout, x.dtype, x.device, x.requires_grad, x.dim(), *indices)

    def empty_parts(self, shape: Sequence[int], nnz: int) -> list[Tensor]:
        """Values, then indices."""
        values = torch.empty((nnz, *shape[self.sparse_dims :]), dtype=self.dtype, device=self.device)
        shapes: list[tuple[int, ...]] = [(self.sparse_dims, nnz)]
        if not self.has_index_matrix:
            compressed = COMPRESSED_DIM[self.layout]
            shapes = [(shape[dim] + 1 if dim == compressed else nnz,) for dim in range(self.sparse_dims)]
        indices = [
            values.new_empty(s, dtype=dtype) for s, dtype in zip(shapes, self.index_dtypes, strict=True)
        ]
        return [values.requires_grad_(self.requires_grad), *indices]


def is_coalesced(x: Tensor) -> bool:
    try:
        return (x._contents if isinstance(x, SparseTensor) else contents_of(x)).pattern.is_coalesced
    except PatternError:
        return False  # the call itself will raise, where Dynamo does not bury the error
