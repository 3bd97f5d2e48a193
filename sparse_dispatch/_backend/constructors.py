"""What torch's sparse constructors and `Tensor.to_sparse*` are traced as."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.compressed import from_arrays
from sparse_dispatch._core.fallback import NotTraceable
from sparse_dispatch._core.layout import BSC, BSR, COMPRESSED_DIM, COO, CSC, CSR, NAMES, Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import differ, same_device
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import RULES
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.torch_internals import assert_in_graph

SPARSIFYING_METHODS = ("to_sparse", *(f"to_sparse_{name}" for name in NAMES.values()))


def sparsify(method: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return RULES[method](x, *args, **kwargs)


def _tensor(data: Any, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):
        return torch.stack(data).to(device=device, dtype=dtype)
    return torch.tensor(data, dtype=dtype, device=device)


def _extent(ids: Tensor) -> Any:
    return torch.cat([ids + 1, ids.new_zeros(1)]).max().item()


def _built(
    name: str, pattern: Pattern, values: Tensor, size: Sequence[int] | None, options: Any
) -> SparseTensor:
    if options.get("requires_grad") or options.get("pin_memory"):
        raise NotTraceable(
            f"{name} cannot make a leaf that requires grad, or a pinned tensor, inside a graph"
        )
    same_device(name, pattern.index_parts[0], values)
    expected = (pattern.nnz, *(values.shape[1:] if size is None else size[len(pattern.shape) :]))
    if values.dim() != len(expected) or any(map(differ, values.shape, expected)):
        raise PatternError(f"{name}: the values must have shape {expected}, not {tuple(values.shape)}")
    return from_values(pattern.checked(), values)


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    **options: Any,
) -> SparseTensor:
    if values is None:
        size = indices if size is None else size
        values = torch.empty(0, dtype=dtype, device=device)
        indices, options["is_coalesced"] = values.new_empty((len(size), 0), dtype=torch.int64), True
    values = _tensor(values, dtype, device)
    matrix = _tensor(indices, torch.int64, values.device)
    if matrix.dim() != 2 or (size is not None and matrix.size(0) > len(size)):
        raise PatternError(
            f"sparse_coo_tensor: indices of shape {tuple(matrix.shape)} are not sparse dimensions x entries"
        )
    shape = list(map(_extent, matrix.unbind())) if size is None else size[: int(matrix.size(0))]
    pattern = Pattern.coo(matrix, shape, bool(options.get("is_coalesced")))
    return _built("sparse_coo_tensor", pattern, values, size, options)


def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    **options: Any,
) -> SparseTensor:
    values = _tensor(values, dtype, device)
    offsets, ids = (
        _tensor(t, None if isinstance(t, Tensor) else torch.int64, values.device)
        for t in (compressed_indices, plain_indices)
    )
    if size is None:
        batch_dims, step = offsets.dim() - 1, -1 if COMPRESSED_DIM[layout] else 1
        sides = values.shape[batch_dims + 1 : batch_dims + 3] if layout in (BSR, BSC) else ()
        grid = (offsets.size(-1) - 1, _extent(ids.flatten()))[::step]
        matrix = [n * side for n, side in zip(grid, sides or (1, 1), strict=True)]
        size = (*offsets.shape[:-1], *matrix, *values.shape[batch_dims + 1 + len(sides) :])
    # Nothing promises that the indices are sorted and distinct, and only the data could tell.
    pattern, values = from_arrays(layout, size, offsets, ids, values, False)
    return _built("sparse_compressed_tensor", pattern, values, size, options)


def sparse_csr_tensor(crow_indices: Any, col_indices: Any, *args: Any, **kwargs: Any) -> SparseTensor:
    return sparse_compressed_tensor(crow_indices, col_indices, *args, **{**kwargs, "layout": CSR})


def sparse_csc_tensor(ccol_indices: Any, row_indices: Any, *args: Any, **kwargs: Any) -> SparseTensor:
    return sparse_compressed_tensor(ccol_indices, row_indices, *args, **{**kwargs, "layout": CSC})


def sparse_bsr_tensor(crow_indices: Any, col_indices: Any, *args: Any, **kwargs: Any) -> SparseTensor:
    return sparse_compressed_tensor(crow_indices, col_indices, *args, **{**kwargs, "layout": BSR})


def sparse_bsc_tensor(ccol_indices: Any, row_indices: Any, *args: Any, **kwargs: Any) -> SparseTensor:
    return sparse_compressed_tensor(ccol_indices, row_indices, *args, **{**kwargs, "layout": BSC})


def eye(
    n: int, m: int | None = None, *, layout: torch.layout, requires_grad: bool = False, **options: Any
) -> Tensor:
    shape = n, n if m is None else m
    ones = torch.ones(torch.sym_min(*shape), **options)
    ids = torch.arange(ones.size(0), device=ones.device)
    diagonal = _built(
        "eye", Pattern(COO, shape, (ids, ids.clone()), True), ones, shape, {"requires_grad": requires_grad}
    )
    return diagonal.to_sparse(layout=layout)


def spdiags(diagonals: Tensor, offsets: Tensor, shape: Sequence[int], layout: Any = None) -> Tensor:
    diagonals, offsets = torch.atleast_2d(diagonals), torch.atleast_1d(offsets)
    if len(shape) != 2 or diagonals.dim() != 2 or offsets.dim() != 1 or differ(len(diagonals), len(offsets)):
        raise PatternError(
            f"spdiags: diagonals of shape {tuple(diagonals.shape)} and offsets of shape "
            f"{tuple(offsets.shape)} do not make a matrix of shape {tuple(shape)}"
        )
    assert_in_graph((offsets[:, None] == offsets).sum() == len(offsets), "spdiags: an offset is repeated")
    which, col = Listing.of(diagonals, 2).ids
    row = col - offsets[which]
    listing = Listing(tuple(shape), (row, col), diagonals.flatten(), False)
    return listing.where((row >= 0) & (row < shape[0]) & (col < shape[1])).sparse(Format(layout or COO))


CONSTRUCTORS: dict[Callable[..., Any], Callable[..., Any]] = {
    getattr(torch, ours.__name__): ours
    for ours in (
        sparse_coo_tensor,
        sparse_compressed_tensor,
        sparse_csr_tensor,
        sparse_csc_tensor,
        sparse_bsr_tensor,
        sparse_bsc_tensor,
    )
} | {torch.sparse.spdiags: spdiags}
