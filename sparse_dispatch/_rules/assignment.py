"""Setting entries through an index.

What was stored in the region becomes a stored zero, and the new entries are added to that. So the pattern
never shrinks, and it grows only by what is assigned and is not zero.
"""

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any, cast

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.entries import coalesced, from_dense, from_entries, in_format, to_dense
from sparse_dispatch._core.inplace import can_write_values, overwrite, record_write
from sparse_dispatch._core.layout import COO, Format, is_sparse
from sparse_dispatch._core.listing import Listing, with_sparse_dims
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.operands import differ, same_device, same_shape, wrap_dim
from sparse_dispatch._core.pattern import Pattern, unravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.indexing import is_mask
from sparse_dispatch._rules.regions import Region
from sparse_dispatch._rules.shared.broadcast import broadcast, lifted, target_shape
from sparse_dispatch._rules.shared.elementwise import as_dense
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.group import match
from sparse_dispatch.lowering.primitives.indices import chosen_ids
from sparse_dispatch.lowering.torch_internals import is_readable, is_transformed, surely

_NUMBERS: tuple[type, ...] = (Number, torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_zero(value: Any) -> bool:
    if type(value) is Tensor:
        return is_readable(value) and not (value.dim() or tracks_gradient(value)) and bool(value == 0)
    return isinstance(value, _NUMBERS) and surely(value == 0)


def _as_entries(name: str, a: SparseTensor, value: Any, shape: Sequence[int], dims: int) -> SparseTensor:
    """`value` as a COO tensor of that shape, with that many sparse dimensions."""
    if isinstance(value, _NUMBERS):
        return broadcast(
            Listing.of(a._stored.new_full([1] * len(shape), cast(Any, value)), dims).sparse(Format()), shape
        )
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: needs a number or a tensor to assign, not a {type(value).__name__}")
    extra = max(value.dim() - len(shape) + 1, 0)
    padded = (*[1] * extra, *shape[1:])
    if any(
        not surely(m == 1) and differ(m, n) for m, n in zip(value.shape[::-1], padded[::-1], strict=False)
    ):
        raise OperandError(
            f"{name}: a value of shape {tuple(value.shape)} does not broadcast to the selection, of shape "
            f"{tuple(shape[1:])}"
        )
    if value.dim():
        same_device(name, a, value)
    x = value.to(a.device, a.dtype)
    x = lifted(x.reshape(x.shape[extra:]) if extra else x, len(shape))
    if isinstance(x, SparseTensor):
        x = with_sparse_dims(in_format(x, Format()), dims)
        x = x.clone() if tracks_gradient(x) else x  # it may be a view of what is about to be overwritten
    elif tracks_gradient(x) or is_transformed(x):  # a zero needs its gradient too
        x = Listing.of(x, dims).sparse(Format())
    else:
        if surely(x.numel() == 1):  # a tracer would take it for a constant, and ask for the result's size
            x = x + torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        x = from_dense(x, Format(), dims)
    return broadcast(cast(SparseTensor, x), shape)


def _new_entries(name: str, a: SparseTensor, region: Region, value: Any, accumulate: bool) -> SparseTensor:
    """Coalesced COO, in the shape of `a` and with its sparse dimensions."""
    dims = len(region.shape) - (a.dim() - region.dims)
    entries = Listing.of(_as_entries(name, a, value, region.shape, dims))
    placed = region.placed(entries if accumulate else region.last_of_repeats(entries))
    return coalesced(with_sparse_dims(placed.sparse(Format()), a._sparse_dims))


def _runs(starts: Tensor, stops: Tensor) -> Tensor:
    lengths = stops - starts
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device=starts.device)


def _entries_near(pattern: Pattern, region: Region) -> tuple[Tensor, list[Tensor]] | None:
    """The numbers and positions of the entries in the rows that the region meets, if they are sorted."""
    dim = 0 if pattern.batch_shape else pattern.compressed_dim or 0
    if (rows := region.ids_in(dim, pattern.nnz)) is None or (
        pattern.layout == COO and not pattern.is_coalesced
    ):
        return None
    if pattern.layout == COO:
        first = pattern.indices[0].contiguous()
        entries = _runs(torch.searchsorted(first, rows), torch.searchsorted(first, rows, right=True))
        return entries, [t[entries].long() for t in pattern.indices]
    if pattern.block and not pattern.batch_shape:
        rows = (rows // pattern.block[dim]).unique_consecutive()
    offsets, each = pattern.offsets, math.prod(pattern.compressed_shape[1:])
    blocks = _runs(offsets[rows * each].long(), offsets[(rows + 1) * each].long())
    major = torch.searchsorted(offsets.contiguous(), blocks.to(offsets.dtype), right=True) - 1
    ids = [*unravel(major, pattern.compressed_shape), pattern.plain_ids[blocks].long()]
    if pattern.compressed_dim:
        ids[-2:] = ids[-1], ids[-2]
    if pattern.block is None:
        return blocks, ids
    height, width, by_column = pattern.block
    k = torch.arange(height * width, device=blocks.device)
    down, across = (k % height, k // height) if by_column else (k // width, k % width)
    batch = [t.repeat_interleave(len(k)) for t in ids[:-2]]
    inner = [ids[-2][:, None] * height + down, ids[-1][:, None] * width + across]
    return (blocks[:, None] * len(k) + k).flatten(), [*batch, *(t.flatten() for t in inner)]


def _places_among(stored: Listing, added: SparseTensor) -> Tensor | None:
    """An entry at the position of each added one, or None if some position has none."""
    owners, places = match(added._pattern.coordinates(), stored.ids, stored.shape)
    is_first = owners.diff(prepend=owners.new_full((1,), -1)) != 0
    return places[is_first] if int(is_first.sum()) == added._pattern.nnz else None


def _assigned(
    name: str, a: SparseTensor, key: Any, value: Any, accumulate: bool = False, in_place: bool = False
) -> SparseTensor:
    """`a` with that assignment. It is `a` itself if it may be written `in_place`, and that took little."""
    if not a._sparse_dims:  # such a tensor is dense in all but name
        if a.dim():
            result = _assigned(name, with_sparse_dims(a, 1), key, value, accumulate)
        else:
            items = key if isinstance(key, tuple) else (key,)
            result = _assigned(name, cast(SparseTensor, a.unsqueeze(0)), (0, *items), value, accumulate)
        return from_entries(Format(), (), (), to_dense(result).reshape(1, *a.shape))
    region, pattern, values = Region(name, a, key), a._pattern, values_of(a)
    added = None if _is_zero(value) else _new_entries(name, a, region, value, accumulate)
    can_look = is_readable(values) and (added is None or is_readable(added._stored))
    entries, ids = (can_look and _entries_near(pattern, region)) or (None, pattern.coordinates())
    near = Listing(pattern.shape, tuple(ids), values if entries is None else values[entries], False)

    written = near.values
    if not accumulate:
        spread = near.spread(region.dims)
        inside = region.contains(spread.ids)[(..., *[None] * (spread.values.dim() - 1))]
        written = spread.values.masked_fill(inside, 0).reshape(written.shape)
    if added is not None and can_look and (places := _places_among(near, added)) is not None:
        written, added = written.index_put((places,), written[places] + values_of(added)), None
    if entries is not None:
        if in_place and added is None and can_write_values(a, written):
            values[entries] = written
            record_write(a)
            return a
        written = values.index_put((entries,), written)
    result = from_values(pattern, written.clone() if written is values else written)
    return result if added is None else cast(SparseTensor, result + in_format(added, pattern.format))


def assign(name: str, target: Tensor, key: Any, value: Any, accumulate: bool = False) -> Any:
    if not is_sparse(target) and not isinstance(target, SparseTensor):
        return NotImplemented
    a = cast(SparseTensor, wrap_tensor(target))
    result = _assigned(name, a, key, value, accumulate, in_place=a is target)
    return target if result is target else overwrite(name, target, result)


@implements("__setitem__")
def setitem(target: Tensor, key: Any, value: Any) -> Any:
    if _can_mask(target, key) and same_shape(key.shape, target.shape) and isinstance(value, _NUMBERS):
        masked_fill_(target, key, value, name="assignment")
        return None
    return NotImplemented if assign("assignment", target, key, value) is NotImplemented else None


def _can_mask(a: Tensor, mask: Any) -> bool:
    is_bool = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.device == a.device
    return is_bool and isinstance(a, SparseTensor) and a._sparse_dims > 0


@implements("masked_fill_")
def masked_fill_(input: Any, mask: Tensor, value: Any, *, name: str = "masked_fill_") -> Any:
    if not _can_mask(input, mask):
        return NotImplemented
    target_shape(name, mask.shape, input.shape)
    _require_one_number(name, value)
    # These need the mask only at the entries, so a graph knows that the pattern stays.
    is_on_pattern = isinstance(mask, SparseTensor) and mask._pattern.same_as(input._pattern)
    if _is_zero(value) or (is_on_pattern and input._pattern.is_coalesced):
        inside = sample(lifted(mask, input.dim()), input._pattern)
        return overwrite(
            name, input, from_values(input._pattern, values_of(input).masked_fill(inside, as_dense(value)))
        )
    mask = lifted(mask, input.dim())
    stored = mask if isinstance(mask, SparseTensor) else from_dense(mask, Format(), mask.dim())
    return assign(name, input, broadcast(stored, input.shape), value)


def _require_one_number(name: str, value: Any) -> None:
    if isinstance(value, Tensor) and value.dim():
        raise OperandError(f"{name}: needs a number or a 0-D tensor, not one of shape {tuple(value.shape)}")


def _register(name: str, arguments: Any) -> None:
    """arguments(name, input, ...) gives the key, the value and whether to accumulate."""

    @implements(name)
    def copying(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor):
            return NotImplemented
        return _assigned(name, input, *arguments(name, input, *args, **kwargs))

    @implements(f"{name}_")
    def in_place(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor):
            return NotImplemented
        return assign(f"{name}_", input, *arguments(f"{name}_", input, *args, **kwargs))


def _of_index_fill(name: str, input: Tensor, dim: int, index: Tensor, value: Any) -> tuple[Any, ...]:
    if index.dim() > 1 or is_mask(index):
        raise IndexError(f"{name}: the index must be 1-D integers, not {index.dim()}-D {index.dtype}")
    _require_one_number(name, value)
    dim = wrap_dim(name, dim, max(input.dim(), 1))
    if not input.dim():
        return chosen_ids(index.to_dense().reshape(-1), 1, dim, name).eq(0).any(), value
    return (*[slice(None)] * dim, index), value


def _of_index_put(
    name: str, input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> tuple[Any, ...]:
    if values.dtype != input.dtype:
        raise OperandError(f"{name}: the values are {values.dtype}, but the tensor is {input.dtype}")
    return tuple(slice(None) if index is None else index for index in indices), values, accumulate


_register("index_fill", _of_index_fill)
_register("index_put", _of_index_put)


@implements("fill_diagonal_")
def fill_diagonal_(input: SparseTensor, fill_value: Any, wrap: bool = False) -> Any:
    if input.dim() < 2 or (input.dim() > 2 and any(differ(n, input.size(0)) for n in input.shape)):
        raise OperandError(
            f"fill_diagonal_: needs a matrix or dimensions of one size, not shape {tuple(input.shape)}"
        )
    _require_one_number("fill_diagonal_", fill_value)
    rows, columns = input.shape[:2]
    ids = (torch.arange(torch.sym_min(rows, columns), device=input.device),) * input.dim()
    if wrap and rows > columns > 0:
        flat = torch.arange(0, rows * columns, columns + 1, device=input.device)
        ids = (flat // columns, flat % columns)
    return assign("fill_diagonal_", input, ids, fill_value)
