"""All that a compiled graph fixes about a sparse input, apart from sizes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.compressed import block_of
from sparse_dispatch._core.layout import COMPRESSED_DIM, COO, NAMES, is_sparse
from sparse_dispatch._core.native import compressed_arrays, contents_of
from sparse_dispatch._core.pattern import Block
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.torch_internals import without_torch_function


def _structure(x: Tensor) -> tuple[Any, ...]:
    """That of `wrap(x)`, without reading any index."""
    if isinstance(x, SparseTensor):
        p = x._pattern
        return p.layout, len(p.shape), p.index_dtypes, p.matrix is not None, p.block, p.even
    if x.layout == COO:
        return COO, x.sparse_dim(), (torch.int64,), True, None, False
    offsets, ids, values = compressed_arrays(x.detach())
    batch_dims = offsets.dim() - 1
    dtypes = (torch.int64 if batch_dims else offsets.dtype, ids.dtype)[
        :: -1 if COMPRESSED_DIM[x.layout] else 1
    ]
    return x.layout, batch_dims + 2, dtypes, False, block_of(x.layout, values, batch_dims), batch_dims > 0


class Signature(NamedTuple):
    kind: type
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    rank: int
    layout: torch.layout
    sparse_dims: int
    index_dtypes: tuple[torch.dtype, ...]
    has_index_matrix: bool
    block: Block | None
    even: bool

    @staticmethod
    def of(x: Tensor) -> "Signature | None":
        if not (isinstance(x, SparseTensor) or is_sparse(x)):
            return None
        with without_torch_function():
            return Signature(type(x), x.dtype, x.device, x.requires_grad, x.dim(), *_structure(x))

    def describes(self, x: Any) -> bool:
        """As `of(x) == self`. A guard asks on every call, so this is the short way for a SparseTensor."""
        if type(x) is not SparseTensor:
            return Signature.of(x) == self
        with without_torch_function():
            return (SparseTensor, x.dtype, x.device, x.requires_grad, x.ndim, *_structure(x)) == self

    @property
    def form(self) -> tuple[str, Any, bool]:
        """The first arguments of `assemble_input`."""
        return NAMES[self.layout], self.block and tuple(self.block), self.even

    @property
    def counter(self) -> str:
        """The method that gives the `count` of `empty_parts`."""
        return "_index_count" if self.kind is SparseTensor and not self.even else "_nnz"

    def empty_parts(self, shape: Sequence[int], count: int) -> list[Tensor]:
        """Values, then indices."""
        dims, sides = self.sparse_dims, self.block[:2] if self.block else (1, 1)
        count = count * math.prod(shape[: dims - 2]) if self.even else count
        values = torch.empty((count * math.prod(sides), *shape[dims:]), dtype=self.dtype, device=self.device)
        shapes: list[tuple[int, ...]] = (
            [(dims, count)] if self.has_index_matrix else [(count,)] * len(self.index_dtypes)
        )
        if (major := COMPRESSED_DIM[self.layout]) is not None:
            shapes[major] = (math.prod(shape[: dims - 2]) * (shape[dims - 2 + major] // sides[major]) + 1,)
        indices = [
            values.new_empty(s, dtype=dtype) for s, dtype in zip(shapes, self.index_dtypes, strict=True)
        ]
        return [values.requires_grad_(self.requires_grad), *indices]


def is_coalesced(x: Tensor) -> bool:
    try:
        if isinstance(x, SparseTensor):
            return x._pattern.is_coalesced
        return contents_of(x).pattern.was_coalesced  # which has just been checked
    except PatternError:
        return False  # the call itself will raise, where Dynamo does not bury the error
