"""`Axis` and the checks of indices, as calls of their twins in csrc/package/axis.cpp."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._export.native.expressions import SYMBOL, dtype_code, expression, failure, string
from sparse_dispatch._export.native.path import current
from sparse_dispatch._export.native.torch_internals import unrecorded_list
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.kernels.axis import Grouping
from sparse_dispatch.lowering.torch_internals import check, leaves


def _list(call: str, length: Any, dtype: torch.dtype = torch.int32) -> Tensor:
    return current.get().bind(unrecorded_list(length, dtype), call)


def _arguments(indices: Tensor, *numbers: Any) -> str:
    if indices.dim() != 1 or indices.dtype not in INDICES:
        raise PatternError(f"indices must be 1-D int32 or int64, not {indices.dim()}-D {indices.dtype}")
    return ", ".join([current.get().view(indices), *map(expression, numbers)])


def ids_or_error(ids: Tensor, size: Any, dtype: torch.dtype, problem: Any, from_end: bool = False) -> Tensor:
    bad, position, flat = current.get().symbol(), current.get().symbol(), ids.flatten()
    report = f"[&](int64_t {bad}, int64_t {position}) {{ {failure(problem(bad, position))} }}"
    call = f"checked_ids({_arguments(flat, size)}, {dtype_code(dtype)}, {expression(from_end)}, {report})"
    return _list(call, flat.size(0), dtype).view(ids.shape)


def checked_offsets(
    x: Tensor, size: Any, nnz: Any, name: str, dtype: torch.dtype, wait: bool = False
) -> Tensor:
    call = f"checked_offsets({_arguments(x, size, nnz)}, {string(name)}, {dtype_code(dtype)})"
    return _list(call, x.size(0), dtype)


class RecordedAxis:
    """It takes the arguments of `axis_of`."""

    def __init__(
        self,
        x: Tensor,
        size: Any,
        nnz: Any,
        compressed: bool,
        name: str,
        from_end: bool = False,
        wait: Any = 0,
    ) -> None:
        self.size, self.nnz, self.compressed, self.device = size, nnz, compressed, x.device
        arguments = f"{_arguments(x, size, nnz, compressed)}, {string(name)}, {expression(from_end)}"
        self.name = current.get().value(f"axis_of({arguments})")
        check(nnz < 2**31)  # which that has checked
        self.stored = self.stored_as(torch.int32)

    def stored_as(self, dtype: torch.dtype) -> Tensor:
        length = self.size + 1 if self.compressed else self.nnz
        return _list(f"stored({self.name}, {dtype_code(dtype)})", length, dtype)

    @cached_property
    def ids(self) -> Tensor:
        return _list(f"ids({self.name})", self.nnz) if self.compressed else self.stored

    @cached_property
    def in_order(self) -> bool:
        return self.compressed or bool(current.get().number(f"in_order({self.name})") != 0)

    @cached_property
    def grouping(self) -> Grouping:
        offsets = _list(f"offsets({self.name})", self.size + 1)
        return Grouping(offsets, None if self.in_order else _list(f"order({self.name})", self.nnz))

    @cached_property
    def longest_group(self) -> Any:
        return current.get().number(f"longest_group({self.name})", least=0)

    def grouped_ids(self, other: Any) -> Tensor | None:
        if other.stored is None:
            return self.grouping.order
        if self.grouping.order is None:
            return other.ids  # type: ignore[no-any-return]
        if isinstance(other, RecordedAxis):
            return _list(f"grouped_ids({self.name}, {other.name})", self.nnz)
        return other.ids.index_select(0, self.grouping.order)  # type: ignore[no-any-return]

    def derive(self, key: Hashable, other: Any, compute: Callable[[], Any]) -> Any:
        return derived_from([self, other], key, compute)


def derived_from(axes: Sequence[Any], key: Hashable, compute: Callable[[], Any]) -> Any:
    path = current.get()
    if path.derivation or not all(isinstance(axis, RecordedAxis) for axis in axes):
        return compute()
    before, name = [set(vars(axis)) for axis in axes], path.name("once")
    # Only the same lines can replay the steps, so the key has their place.
    parts = ["std::string(__func__) + std::to_string(__LINE__)"]
    parts += [f"' ' + std::to_string({symbol})" for symbol in SYMBOL.findall(repr(key))]
    path.write(f"Derivation {name}({' + '.join(parts)}, {{{', '.join(axis.name for axis in axes)}}});")
    path.derivation = name
    result = compute()
    path.derivation = None
    kept = [path.whole(x)[0] for x in leaves(result) if isinstance(x, Tensor)]
    path.write(f"{name}.finish({{{', '.join(kept)}}});")
    for axis, known in zip(axes, before, strict=True):
        for attribute in vars(axis).keys() - known - {"in_order"}:  # a replay does not have its tensors
            delattr(axis, attribute)
    return result
