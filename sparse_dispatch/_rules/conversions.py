"""To other layouts, dtypes and devices."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core import entries
from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.layout import BSC, BSR, COMPRESSED_DIM, COO, NAMES, Format
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.native import is_constructor_node
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import current_backward_node

implements("coalesce")(lambda a: entries.coalesced(a))


@implements("to_dense", "_to_dense")
def to_dense(a: SparseTensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> Tensor:
    return entries.to_dense(a).to(dtype or a.dtype)


@implements("aten.to_dense")
def to_dense_for_cpp(a: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    """The backward of a native constructor only samples the result, so it can stay sparse."""
    return a if is_constructor_node(current_backward_node()) else to_dense(a, *args, **kwargs)


def _format(x: Tensor, layout: torch.layout, blocksize: Any) -> Format:
    if layout not in COMPRESSED_DIM:
        raise OperandError(f"to_sparse: {layout} is not a sparse layout")
    if layout not in (BSR, BSC):
        if blocksize is not None:
            raise OperandError(f"to_sparse: {layout} has no blocks, so it takes no blocksize")
        return Format(layout)
    if blocksize is None and isinstance(x, SparseTensor):
        blocksize = x._pattern.format.blocksize
    sides = [blocksize] * 2 if isinstance(blocksize, int | torch.SymInt) else blocksize
    if sides is None or len(sides) != 2 or min(sides) < 1:
        raise OperandError(f"to_sparse: {layout} needs a blocksize of two positive numbers, not {blocksize}")
    return Format(layout, (int(sides[0]), int(sides[1])))


@implements("to_sparse", "_to_sparse")
def to_sparse(
    x: Tensor,
    sparse_dim: int | None = None,
    *,
    layout: torch.layout | None = None,
    blocksize: Any = None,
    dense_dim: int | None = None,
) -> SparseTensor:
    """Of a dense tensor too, for compiled graphs."""
    format = _format(x, layout or COO, blocksize)
    least = min(x.dim(), 1) if format.layout == COO else 2
    if sparse_dim is None and dense_dim is not None:
        sparse_dim = x.dim() - dense_dim
    if sparse_dim is None:
        sparse_dim = x.dim()
        if isinstance(x, SparseTensor):
            sparse_dim, least = (x._sparse_dims, 0) if format.layout == COO else (max(x._sparse_dims, 2), 2)
    if not least <= sparse_dim <= x.dim():
        raise OperandError(
            f"to_sparse: a {x.dim()}-D {format.layout} tensor cannot have {sparse_dim} sparse dimensions"
        )
    if format.fitting(x.shape[:sparse_dim]) != format:
        raise OperandError(
            f"to_sparse: blocks of {format.blocksize} do not tile a tensor of shape {tuple(x.shape)}"
        )
    if isinstance(x, SparseTensor):
        return entries.in_format(with_sparse_dims(x, sparse_dim), format)
    return entries.from_dense(x, format, sparse_dim)


def _register_layout(layout: torch.layout) -> None:
    def with_blocks(x: Tensor, blocksize: Any, dense_dim: int | None = None) -> SparseTensor:
        return to_sparse(x, layout=layout, blocksize=blocksize, dense_dim=dense_dim)

    name = f"to_sparse_{NAMES[layout]}"
    implements(name, f"_{name}")(
        with_blocks if layout in (BSR, BSC) else lambda x, dense_dim=None: with_blocks(x, None, dense_dim)
    )


for _layout in NAMES:
    _register_layout(_layout)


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
    if result.dtype != a.dtype and not (is_inexact(a.dtype) and is_inexact(result.dtype)):
        a = entries.coalesced(a)  # truncation and saturation do not commute with adding duplicates
        result = values_of(a).to(result)
    return from_values(a._pattern.to(result.device), result)


def _register_conversion(method: str) -> None:
    implements(method)(lambda a, *args, **kwargs: _converted(a, method, *args, **kwargs))


_DTYPES = "double float half bfloat16 cdouble cfloat chalf long int short char byte bool"

for _method in ("to", "type_as", "cpu", "cuda", *_DTYPES.split()):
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
