"""To and from SciPy's sparse arrays."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.compressed import from_arrays, native_offsets, native_values
from sparse_dispatch._core.entries import in_format
from sparse_dispatch._core.layout import BSC, BSR, COO, NAMES, Format, is_sparse
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError, PatternError


def _tensor(array: Any) -> Tensor:
    shareable = array.flags.writeable and array.flags.c_contiguous and array.dtype.isnative
    return torch.from_numpy(array if shareable else array.astype(array.dtype.newbyteorder("="), order="C"))


def _signed(array: Any) -> Any:
    """torch has few operators for unsigned integers of more than 8 bits."""
    if array.dtype.kind != "u" or array.dtype.itemsize == 1:
        return array
    if array.dtype.itemsize == 8 and (most := array.tocoo().data.max(initial=0)) >= 2**63:
        raise OperandError(f"wrap: the uint64 value {most} does not fit int64; convert the array to float64")
    return array.astype("int32" if array.dtype.itemsize == 2 else "int64")


def from_scipy(array: Any) -> SparseTensor:
    """CSR, CSC and BSR keep their layout; every other format becomes COO."""
    array = _signed(array)
    shape = tuple(map(int, array.shape))
    if array.format in ("csr", "csc", "bsr") and len(shape) == 2:
        offsets, layout = _tensor(array.indptr), getattr(torch, f"sparse_{array.format}")
        ids = _tensor(array.indices).to(offsets.dtype)
        pattern, values = from_arrays(layout, shape, offsets, ids, _tensor(array.data), True)
    else:
        array = array.tocoo()
        pattern, values = (
            Pattern(COO, shape, tuple(_tensor(ids) for ids in array.coords), True),
            _tensor(array.data),
        )
    pattern = pattern.checked()
    if values.shape != (pattern.nnz,):
        raise PatternError(f"wrap: there are {values.numel()} values for {pattern.nnz} entries")
    return from_values(pattern, values)


def to_scipy(x: Tensor) -> Any:
    """A copy of a sparse tensor, native or wrapped, as a SciPy sparse array.

    COO, CSR, CSC and BSR matrices keep their layout, BSC becomes BSR, and batched and hybrid tensors become
    COO. SciPy has no half precision, so that becomes float32.
    """
    import scipy.sparse  # takes a third of a second

    if not is_sparse(x) or not x.dim():
        raise OperandError("to_scipy: needs a sparse tensor with at least one dimension")
    a: Any = wrap_tensor(x.detach()).to("cpu", accumulation_dtype(x.dtype))
    a = with_sparse_dims(a, a.dim())
    if a.dim() != 2 or a.layout == BSC:
        a = in_format(a, Format(BSR, a._pattern.format.blocksize) if a.dim() == 2 else Format())
    pattern = a._pattern.checked()  # SciPy trusts its indices
    values = native_values(pattern, a._stored).numpy(force=True)
    if pattern.layout == COO:
        return scipy.sparse.coo_array(
            (values, tuple(t.numpy() for t in pattern.indices)), pattern.shape, copy=True
        )
    arrays = values, pattern.plain_ids.numpy(), native_offsets(pattern).numpy()
    return getattr(scipy.sparse, f"{NAMES[pattern.layout]}_array")(arrays, pattern.shape, copy=True)
