"""The sparse layouts, and the single check for them."""

import torch

COO, CSR, CSC = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc
BSR, BSC = torch.sparse_bsr, torch.sparse_bsc

# The dimension that each layout stores as offsets.
COMPRESSED_DIM = {COO: None, CSR: 0, CSC: 1, BSR: 0, BSC: 1}
TRANSPOSED = {COO: COO, CSR: CSC, CSC: CSR, BSR: BSC, BSC: BSR}
NAMES = {COO: "coo", CSR: "csr", CSC: "csc", BSR: "bsr", BSC: "bsc"}


def is_sparse(x: object) -> bool:
    """Whether `x` is a tensor in any sparse layout, native or wrapped.

    `Tensor.is_sparse` is true for COO alone.
    """
    return isinstance(x, torch.Tensor) and x.layout in COMPRESSED_DIM
