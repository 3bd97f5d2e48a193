"""To other layouts, dtypes and devices."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch import _entries
from sparse_dispatch._autograd import from_values, values_of
from sparse_dispatch._layout import COO, CSC, CSR
from sparse_dispatch._native import contents_of, native_from
from sparse_dispatch._registry import RULES_BELOW_AUTOGRAD, implements
from sparse_dispatch._tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError

implements("coalesce")(_entries.coalesced)


@implements("to_dense", "_to_dense")
def to_dense(a: SparseTensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> Tensor:
    return _entries.to_dense(a).to(dtype or a.dtype)


@implements("to_sparse", "_to_sparse")
def to_sparse(
    x: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: torch.layout | None = None,
    blocksize: Any = None,
    dense_dim: int | None = None,
) -> Any:
    """Of a dense tensor too, for compiled graphs."""
    layout = layout or COO
    if layout not in (COO, CSR, CSC) or blocksize is not None:
        return NotImplemented
    if sparse_dim is None and dense_dim is not None:
        sparse_dim = x.dim() - dense_dim
    present = x.sparse_dim() if isinstance(x, SparseTensor) else None
    if sparse_dim is None:
        sparse_dim = present or x.dim()
    if not 0 <= sparse_dim <= x.dim() or (layout != COO and sparse_dim < 2):
        raise OperandError(
            f"to_sparse: a {x.dim()}-D {layout} tensor cannot have {sparse_dim} sparse dimensions"
        )
    if sparse_dim == 0 or present not in (None, sparse_dim) or (layout != COO and sparse_dim > 2):
        return NotImplemented
    if isinstance(x, SparseTensor):
        return _entries.in_layout(x, layout)
    return _entries.from_dense(x, layout, sparse_dim)


def _register_layout(name: str, layout: torch.layout) -> None:
    implements(name, f"_{name}")(lambda x, dense_dim=None: to_sparse(x, layout=layout, dense_dim=dense_dim))


_register_layout("to_sparse_coo", COO)
_register_layout("to_sparse_csr", CSR)
_register_layout("to_sparse_csc", CSC)


def _converted(a: Tensor, method: str, *args: Any, **kwargs: Any) -> Any:
    """`a`, with a conversion method applied to its values."""
    kwargs.pop("memory_format", None)
    args = tuple(x._stored if isinstance(x, SparseTensor) else x for x in args)
    kwargs = {key: x._stored if isinstance(x, SparseTensor) else x for key, x in kwargs.items()}
    if not isinstance(a, SparseTensor):
        return getattr(a, method)(*args, **kwargs)
    values = values_of(a)
    result = getattr(values, method)(*args, **kwargs)
    if result is values:
        return a
    if result.dtype != a.dtype and not (result.is_floating_point() or result.is_complex()):
        a = _entries.coalesced(a)  # truncation does not commute with adding duplicates
        result = values_of(a).to(result)
    return from_values(a._pattern.to(result.device), result)


def _register_conversion(method: str) -> None:
    implements(method)(lambda a, *args, **kwargs: _converted(a, method, *args, **kwargs))


for _method in ("to", "type_as", "cpu", "cuda", "double", "float", "half", "bfloat16", "long", "int", "bool"):
    _register_conversion(_method)


@implements("type")
def type_(a: SparseTensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        prefix, _, name = a._stored.type().rpartition(".")
        return f"{prefix}.sparse.{name}"
    return _converted(a, "type", dtype, non_blocking)


@implements("result_type")
def result_type(tensor: Any, other: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        return torch.empty([0] * x.dim(), dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x

    return torch.result_type(stand_in(tensor), stand_in(other))


@implements("_to_copy")
def to_copy(a: SparseTensor, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return _converted(a, "to", device=device, dtype=dtype, copy=True)


@implements("sparse_mask")
def sparse_mask(x: Tensor, mask: Tensor) -> Any:
    if not isinstance(mask, SparseTensor):
        raise OperandError("sparse_mask: the mask must be sparse")
    if x.shape != mask.shape:
        raise OperandError(f"sparse_mask: the shapes {tuple(x.shape)} and {tuple(mask.shape)} differ")
    if isinstance(x, SparseTensor) and x.sparse_dim() != mask.sparse_dim():
        return NotImplemented
    return _entries.without_repeats(mask._pattern, _entries.sample(x, mask._pattern))


@implements("sparse_mask", table=RULES_BELOW_AUTOGRAD)
def gradient_of_constructor(grad: Tensor, mask: Tensor) -> Any:
    """The backward of a native constructor reads one value for each of its entries, duplicates included."""
    if isinstance(mask, SparseTensor):
        return sparse_mask(grad, mask)
    pattern = contents_of(mask).pattern
    return native_from(pattern, _entries.sample(grad, pattern))
