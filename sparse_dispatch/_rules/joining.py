"""Joining tensors and splitting them. A dense member of a sparse result is stored whole."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.entries import summable
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import differ, listed, same_device, shape_only, wrap_dim
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.indexing import sliced
from sparse_dispatch._rules.shared.broadcast import lifted
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import surely


def _joined(name: str, tensors: Sequence[Tensor], dims: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Each starts where the one before it ends, in all of `dims`."""
    sparse = [x for x in tensors if isinstance(x, SparseTensor)]
    sparse_dims = max(max(dims) + 1, *(a._sparse_dims for a in sparse))
    starts, parts = [0] * sparse_dims, list[Listing]()
    for x in tensors:
        same_device(name, tensors[0], x)
        part = Listing.of(summable(x) if isinstance(x, SparseTensor) else x, sparse_dims)
        ids = tuple(t + starts[dim] if dim in dims and parts else t for dim, t in enumerate(part.ids))
        parts.append(part._replace(ids=ids))
        starts = [
            start + size if dim in dims else size
            for dim, (start, size) in enumerate(zip(starts, part.shape, strict=True))
        ]
    ids = tuple(torch.cat(column) for column in zip(*(part.ids for part in parts), strict=True))
    ordered = all(surely(size == 1) for size in starts[: dims[0]]) and all(part.ordered for part in parts)
    listing = Listing(tuple(starts), ids, torch.cat([part.values.to(dtype) for part in parts]), ordered)
    return listing.sparse(sparse[0]._pattern.format if sparse[0]._sparse_dims == sparse_dims else Format())


def _common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (x.dtype for x in tensors))


@implements("cat", "concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0, *, name: str = "cat") -> Tensor:
    dtype = _common_dtype(tensors)
    members = [
        x for x in tensors if not (x.dim() == 1 and surely(x.size(0) == 0))
    ] or tensors  # as torch allows
    first = members[0]
    dim = wrap_dim(name, dim, first.dim())
    for x in members:
        if x.dim() != first.dim() or any(differ(x.size(d), n) for d, n in enumerate(first.shape) if d != dim):
            raise OperandError(
                f"{name}: shapes {tuple(first.shape)} and {tuple(x.shape)} differ outside dimension {dim}"
            )
    if not any(isinstance(x, SparseTensor) for x in members):
        return torch.cat(list(members), dim).to(dtype)
    return _joined(name, members, [dim], dtype)


@implements("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    for x in tensors:
        if x.dim() != tensors[0].dim() or any(map(differ, x.shape, tensors[0].shape)):
            raise OperandError(f"stack: shapes {tuple(tensors[0].shape)} and {tuple(x.shape)} differ")
    return cat([x.unsqueeze(dim) for x in tensors], dim, name="stack")


@implements("vstack", "row_stack")
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([lifted(x, 2) for x in tensors], 0, name="vstack")


@implements("hstack")
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([lifted(x, 1) for x in tensors], int(tensors[0].dim() > 1), name="hstack")


@implements("block_diag")
def block_diag(*tensors: Any) -> Tensor:
    members = listed(tensors)
    if (rank := max(x.dim() for x in members)) > 2:
        raise OperandError(f"block_diag: needs tensors of at most 2 dimensions, not {rank}")
    return _joined("block_diag", [lifted(x, 2) for x in members], [0, 1], _common_dtype(members))


def _pieces(a: SparseTensor, dim: int, shapes: Sequence[Tensor]) -> tuple[Tensor, ...]:
    dim = wrap_dim("split", dim, a.dim())
    lengths = [piece.size(dim) for piece in shapes]
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(sliced(a, dim, start, length) for start, length in zip(starts, lengths, strict=False))


@implements("split", "split_with_sizes")
def split(tensor: SparseTensor, *args: Any, dim: int = 0, **sizes: Any) -> tuple[Tensor, ...]:
    size, dim = (*args, *sizes.values(), dim)[:2]  # each spelling has its own keyword
    return _pieces(tensor, dim, shape_only(tensor).split(size, dim))


@implements("chunk")
def chunk(input: SparseTensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    return _pieces(input, dim, shape_only(input).chunk(chunks, dim))


@implements("tensor_split")
def tensor_split(input: SparseTensor, *args: Any, dim: int = 0, **where: Any) -> tuple[Tensor, ...]:
    cuts, dim = (*args, *where.values(), dim)[:2]
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if not isinstance(cuts, Sequence):
        return _pieces(input, dim, shape_only(input).tensor_split(cuts, dim))
    before = [slice(None)] * wrap_dim("tensor_split", dim, input.dim())
    return tuple(input[(*before, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None]))


@implements("unbind")
def unbind(input: SparseTensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(input.select(dim, i) for i in range(input.size(wrap_dim("unbind", dim, input.dim()))))
