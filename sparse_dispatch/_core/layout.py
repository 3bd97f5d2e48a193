"""The sparse layouts, and the single check for them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from sparse_dispatch.lowering.torch_internals import surely

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc

# Which of a matrix's two dimensions each layout stores as offsets.
COMPRESSED_DIM = {COO: None, CSR: 0, CSC: 1, BSR: 0, BSC: 1}
TRANSPOSED = {COO: COO, CSR: CSC, CSC: CSR, BSR: BSC, BSC: BSR}
WITHOUT_BLOCKS = {COO: COO, CSR: CSR, CSC: CSC, BSR: CSR, BSC: CSC}
NAMES = {COO: "coo", CSR: "csr", CSC: "csc", BSR: "bsr", BSC: "bsc"}


class Format(NamedTuple):
    """A layout, with the rows and columns of its blocks if it has any."""

    layout: torch.layout = COO
    blocksize: tuple[int, int] | None = None

    def fitting(self, shape: Sequence[int]) -> "Format":
        """The nearest format that can have these sparse dimensions."""
        if len(shape) < 2:
            return Format()
        if self.blocksize and not all(
            surely(n % b == 0) for n, b in zip(shape[-2:], self.blocksize, strict=True)
        ):
            return Format(WITHOUT_BLOCKS[self.layout])
        return self


def is_sparse(x: object) -> bool:
    """Whether `x` is a tensor in any sparse layout, native or wrapped.

    `Tensor.is_sparse` is true for COO alone.
    """
    return isinstance(x, torch.Tensor) and x.layout in COMPRESSED_DIM
