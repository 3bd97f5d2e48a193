"""SciPy sparse arrays as sparse tensors."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._autograd import from_values
from sparse_dispatch._layout import COO, CSC, CSR
from sparse_dispatch._pattern import Pattern
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError


def _tensor(array: Any) -> Tensor:
    shareable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    return torch.from_numpy(array if shareable else array.astype(array.dtype.newbyteorder("="), order="C"))


def from_scipy(array: Any) -> SparseTensor:
    """CSR and CSC keep their layout; every other format becomes COO."""
    shape = tuple(map(int, array.shape))
    if array.format in ("csr", "csc") and len(shape) == 2:
        offsets = _tensor(array.indptr)
        indices = (offsets, _tensor(array.indices).to(offsets.dtype))
        by_row = array.format == "csr"
        pattern = Pattern(CSR if by_row else CSC, shape, indices if by_row else indices[::-1], True)
    else:
        array = array.tocoo()
        pattern = Pattern(COO, shape, tuple(_tensor(ids) for ids in array.coords), True)
    pattern, values = pattern.checked(), _tensor(array.data)
    if values.shape != (pattern.nnz,):
        raise PatternError(f"wrap: there are {values.numel()} values for {pattern.nnz} entries")
    return from_values(pattern, values)
