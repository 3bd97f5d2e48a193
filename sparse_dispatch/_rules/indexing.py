"""Picking slices and entries. The result is a copy; `assignment.py` writes through an index."""

import dataclasses
import math
import operator
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, to_dense
from sparse_dispatch._core.fallback import DENSE_LIMIT_BYTES, FallbackError
from sparse_dispatch._core.layout import COO, Format, is_sparse
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import differ, shape_only, wrap_dim
from sparse_dispatch._core.pattern import Pattern, unravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shapes import reshaped
from sparse_dispatch._rules.shared.broadcast import take_segments_of
from sparse_dispatch._rules.shared.elementwise import result_shape
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.errors import IndexRangeError, OperandError
from sparse_dispatch.lowering.primitives.group import match
from sparse_dispatch.lowering.primitives.indices import chosen_ids, true_positions
from sparse_dispatch.lowering.torch_internals import is_readable, surely


def _picks_compressed_rows(pattern: Pattern, dim: int) -> bool:
    """Whether whole rows of CSR, or columns of CSC, move, so that the others need not be read."""
    major = len(pattern.shape) - 2 + (pattern.compressed_dim or 0)
    return pattern.layout != COO and (dim < len(pattern.batch_shape) or (dim == major and not pattern.block))


def _compressed_rows(a: SparseTensor, dim: int, ids: Tensor) -> SparseTensor:
    pattern, rows = a._pattern, ids
    if pattern.batch_shape:
        every = torch.arange(math.prod(pattern.compressed_shape), device=ids.device).view(
            pattern.compressed_shape
        )
        rows = every.index_select(min(dim, every.dim() - 1), ids).flatten()
    values = (
        values_of(a).unflatten(0, (pattern.index_count, pattern.block_area))
        if pattern.block
        else values_of(a)
    )
    offsets, plain, values = take_segments_of(pattern.offsets, pattern.plain_ids, values, rows)
    shape = (*pattern.shape[:dim], ids.size(0), *pattern.shape[dim + 1 :])
    even = pattern.even and dim < len(pattern.batch_shape)
    picked = Pattern.compressed(pattern.layout, shape, offsets, plain, False, pattern.block, even)
    return from_values(picked.part_of(pattern), values.flatten(0, 1) if pattern.block else values)


def is_few_rows(a: SparseTensor, dim: int, count: int) -> bool:
    """Whether picking so many compressed rows first is quicker than reading them all. Never in a graph."""
    is_matrix = a._sparse_dims == 2 and is_readable(a._stored)
    return is_matrix and _picks_compressed_rows(a._pattern, dim) and 4 * count < a._pattern.shape[dim]


def sliced(a: SparseTensor, dim: int, start: int, length: int, step: int = 1) -> Tensor:
    """Of a range that is known to fit."""
    pattern = a._pattern
    if dim >= a._sparse_dims:
        key = (*[slice(None)] * (dim - a._sparse_dims + 1), slice(start, start + length * step, step))
        return from_values(pattern, values_of(a)[key].clone())
    if _picks_compressed_rows(pattern, dim):
        return _compressed_rows(a, dim, torch.arange(length, device=a.device) * step + start)
    listing = Listing.of(a)
    ids = listing.ids[dim] - start
    kept = (ids >= 0) & (ids < length * step)
    if not surely(step == 1):
        kept, ids = kept & (ids % step == 0), ids // step
    return listing.splice(dim, dim + 1, [length], [ids]).where(kept).tensor(pattern.format)


def _at_crossings(name: str, a: SparseTensor, indices: dict[int, Tensor]) -> Tensor:
    """As in a[rows[:, None], columns], without listing every pair."""
    counts = [t.numel() for t in indices.values()]
    if surely((size := math.prod(counts) * a.element_size()) > DENSE_LIMIT_BYTES):
        raise FallbackError(
            f"{name}: the result is dense, and its {' x '.join(map(str, counts))} elements would take "
            f"{int(size) / 2**30:,.1f} GiB, above the limit of {DENSE_LIMIT_BYTES >> 30} GiB; "
            "a[rows][:, columns] stays sparse"
        )
    part: Any = a
    for dim, index in indices.items():
        part = _gathered(name, part, {dim: index.flatten()})
    return to_dense(part)[
        tuple(torch.arange(t.numel(), device=a.device).view(t.shape) for t in indices.values())
    ]


def _gathered(name: str, a: SparseTensor, indices: dict[int, Tensor], from_end: bool = True) -> Tensor:
    """By integer tensors, as in NumPy: their shape replaces adjacent dimensions, or else goes first."""
    dims, pattern = list(indices), a._pattern
    try:
        shape = result_shape(name, [t.to(a.device) for t in indices.values()])
    except OperandError as error:
        raise IndexError(str(error)) from None
    counts = [t.numel() for t in indices.values()]
    if (
        len(dims) == a.dim() > 1
        and surely(math.prod(shape) == math.prod(counts))
        and surely(sum(counts) < math.prod(counts))
    ):
        return _at_crossings(name, a, indices)
    ids = [
        chosen_ids(t.to(a.device).expand(shape).flatten(), a.size(dim), dim, name, from_end)
        for dim, t in indices.items()
    ]
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    if place >= a._sparse_dims > 0:
        key = (*[slice(None)] * (place - a._sparse_dims + 1), *(t.view(shape) for t in ids))
        return from_values(pattern, values_of(a)[key])
    if len(dims) == 1 and _picks_compressed_rows(pattern, place):
        return reshaped(_compressed_rows(a, place, ids[0]), (*a.shape[:place], *shape, *a.shape[place + 1 :]))
    listing = Listing.of(a, dims[-1] + 1)
    picks, entries = match(ids, [listing.ids[dim] for dim in dims], [a.size(dim) for dim in dims])
    others = [dim for dim in range(len(listing.shape)) if dim not in dims]
    result = listing.take(entries, listing.ordered and place == 0)
    result = result._replace(
        shape=tuple(result.shape[d] for d in others), ids=tuple(result.ids[d] for d in others)
    )
    keeps_matrices = len(listing.shape) == a._sparse_dims and (
        dims[-1] < len(pattern.batch_shape) or len(dims) == len(shape) == 1
    )
    picked = result.splice(place, place, shape, unravel(picks, shape)).tensor(
        pattern.format if keeps_matrices else Format()
    )
    # Single elements were asked for, so there is about one stored for each.
    return to_dense(picked) if len(dims) > 1 and not others and isinstance(picked, SparseTensor) else picked


def require_integers(name: str, index: Tensor) -> None:
    if index.dtype not in INDICES:
        raise IndexError(f"{name}: an index must be int32, int64 or bool, not {index.dtype}")


@implements("index_select")
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    require_integers("index_select", index)
    if index.dim() > 1:
        raise IndexError(f"index_select: the index must be 1-D, not {index.dim()}-D")
    index = index.to_dense().flatten()
    if not (isinstance(input, SparseTensor) and input.dim()):
        return input.to_dense().index_select(dim, index)
    dim = wrap_dim("index_select", dim, input.dim())
    return _gathered("index_select", input, {dim: index}, from_end=False)


@implements("narrow", "narrow_copy")
def narrow(input: SparseTensor, dim: int, start: Any, length: int) -> Tensor:
    dim, start = wrap_dim("narrow", dim, input.dim()), start.item() if isinstance(start, Tensor) else start
    size = input.size(dim)
    first = start + size if surely(start < 0) else start
    if surely(first < 0) or surely(length < 0) or surely(first + length > size):
        raise IndexRangeError(
            f"narrow: {length} elements from {start} do not fit dimension {dim}, of size {size}"
        )
    return sliced(input, dim, first, length)


@implements("select")
def select(input: SparseTensor, dim: int, index: int) -> Tensor:
    dim = wrap_dim("select", dim, input.dim())
    size = input.size(dim)
    if not -size <= index < size:
        raise IndexRangeError(f"select: index {index} is out of range for dimension {dim}, of size {size}")
    one: Any = sliced(input, dim, index + size if index < 0 else index, 1)
    if dim >= input._sparse_dims:
        return from_values(one._pattern, values_of(one).squeeze(dim - input._sparse_dims + 1))
    if dim < len(one._pattern.batch_shape):
        shape = (*one._pattern.shape[:dim], *one._pattern.shape[dim + 1 :])
        return from_values(dataclasses.replace(one._pattern, shape=shape), values_of(one))
    return Listing.of(one).splice(dim, dim + 1, (), ()).tensor(Format())


@implements("nonzero", "argwhere")
def nonzero(input: SparseTensor, *, as_tuple: bool = False) -> Any:
    if not input._sparse_dims:
        return to_dense(input).nonzero(as_tuple=True) if as_tuple else to_dense(input).nonzero()
    a = coalesced(input.detach().to_sparse_coo())
    entries, *inside = true_positions(a._stored != 0).unbind()
    ids = (*(t[entries] for t in a._pattern.coordinates()), *inside)
    return ids if as_tuple else torch.stack(ids, 1)


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _normalised(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | Tensor | torch.SymInt):
        return item
    if isinstance(item, int) and not isinstance(item, bool):
        return item
    if isinstance(item, list | tuple | range) and not len(item):
        return torch.empty(0, dtype=torch.int64)
    try:
        index = torch.as_tensor(item)
    except (TypeError, ValueError, RuntimeError):
        raise IndexError(f"index: a {type(item).__name__} cannot index a tensor") from None
    return operator.index(item) if index.dim() == 0 and index.dtype != torch.bool else index


def spelled_out(key: Any, rank: int) -> list[Any]:
    """Without an ellipsis."""
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(item.dim() if is_mask(item) else 1 for item in items if item is not None and item is not ...)
    dots = [i for i, item in enumerate(items) if item is ...]
    if used > rank or len(dots) > 1:
        raise IndexError(f"index: too many indices for a tensor with {rank} dimensions")
    for i in dots:
        items[i : i + 1] = [slice(None)] * (rank - used)
    return items


def _slice(x: Any, dim: int, item: slice) -> Any:
    if item.start is item.stop is item.step is None:
        return x
    key = (*[slice(None)] * dim, item)
    if not isinstance(x, SparseTensor):
        return x[key]
    size, length = x.size(dim), shape_only(x)[key].size(dim)
    start = size - shape_only(x)[(*key[:-1], slice(item.start, None))].size(dim)
    return sliced(x, dim, start, length, 1 if item.step is None else item.step)


def _on_picked_rows(x: Any, items: list[Any]) -> tuple[Any, list[Any]]:
    """a[rows, columns] is a[rows][arange, columns], which reads only those rows."""
    if (
        not isinstance(x, SparseTensor)
        or len(items) < 2
        or any(item is None or is_mask(item) for item in items)
    ):
        return x, items
    for dim, item in enumerate(items[:2]):
        is_list = isinstance(item, Tensor) and not is_sparse(item) and item.dtype in INDICES and item.dim()
        others = items[:dim] + items[dim + 1 :]
        is_alone = all(isinstance(s, slice) and s.start is s.stop is s.step is None for s in others)
        if is_list and not is_alone and is_few_rows(x, dim, item.numel()):
            ids = chosen_ids(item.to(x.device).flatten(), x.size(dim), dim, "index")
            places = torch.arange(len(ids), device=x.device).view(item.shape)
            return _compressed_rows(x, dim, ids), [*items[:dim], places, *items[dim + 1 :]]
    return x, items


@implements("__getitem__")
def getitem(input: Tensor, key: Any) -> Tensor:
    dim, indices = 0, dict[int, Tensor]()
    x, items = _on_picked_rows(input, spelled_out(key, input.dim()))
    for item in items:
        if item is None:
            x, dim = x.unsqueeze(dim), dim + 1
        elif isinstance(item, slice):
            x, dim = _slice(x, dim, item), dim + 1
        elif not isinstance(item, Tensor):
            x = x.select(dim, item)
        elif is_mask(item):
            x, item = (x, item) if item.dim() else (x.unsqueeze(dim), item.reshape(1))
            if any(map(differ, item.shape, x.shape[dim:])):
                raise IndexError(
                    f"index: a mask of shape {tuple(item.shape)} does not fit a tensor of shape "
                    f"{tuple(x.shape)} from dimension {dim}"
                )
            where = (
                nonzero(item, as_tuple=True)
                if isinstance(item, SparseTensor)
                else true_positions(item).unbind()
            )
            indices |= dict(enumerate(where, dim))
            dim += item.dim()
        else:
            require_integers("index", item)
            if item.dim():
                indices[dim], dim = item.to_dense(), dim + 1
            else:
                x = x.index_select(
                    dim, chosen_ids(item.to_dense().view(1), x.size(dim), dim, "index")
                ).select(dim, 0)
    if not indices:
        return from_values(x._pattern, values_of(x)) if x is input and isinstance(x, SparseTensor) else x
    if isinstance(x, SparseTensor):
        return _gathered("index", x, indices)
    picked: Tensor = x[tuple(indices.get(dim, slice(None)) for dim in range(max(indices) + 1))]
    return picked


@implements("masked_select")
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise OperandError(f"masked_select: the mask must be bool, not {mask.dtype}")
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask].to_dense()
