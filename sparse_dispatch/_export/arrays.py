"""A sparse tensor as the arrays that torch's constructors take, and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from sparse_dispatch._core import compressed
from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.layout import BSC, COMPRESSED_DIM, COO, CSC, CSR
from sparse_dispatch._core.native import compressed_arrays, unwrap_tensor
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import check, native_coo_parts

_NAMES = {
    None: ("indices", "values"),
    0: ("crow_indices", "col_indices", "values"),
    1: ("ccol_indices", "row_indices", "values"),
}


def _whole(x: Tensor) -> Tensor:
    """A saved program holds whole storages."""
    is_whole = x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes
    return x.detach() if is_whole else x.detach().clone(memory_format=torch.contiguous_format)


def arrays_of_result(a: SparseTensor) -> tuple[Tensor, ...]:
    pattern = a._pattern
    if pattern.layout == COO:
        return pattern.index_matrix(), a._stored
    if pattern.batch_shape and not pattern.even:
        raise NotImplementedError(
            "export: the matrices of this batch may differ in their numbers of entries; return it as COO"
        )
    values = compressed.native_values(pattern, a._stored)
    return compressed.native_offsets(pattern), compressed.native_ids(pattern), values


class Arrays:
    """Those of an example, with what they leave out. A shape that is dynamic comes as one more tensor."""

    def __init__(self, example: Tensor, dynamic_dims: Any = None) -> None:
        native = unwrap_tensor(example) if isinstance(example, SparseTensor) else example.detach()
        self.layout, self.shape = native.layout, tuple(native.shape)
        self.is_coalesced = native.layout != COO or native.is_coalesced()
        arrays = native_coo_parts(native) if native.layout == COO else compressed_arrays(native)
        self.tensors = tuple(map(_whole, arrays))
        self.names = _NAMES[COMPRESSED_DIM[native.layout]]
        dims = dynamic_dims.items() if isinstance(dynamic_dims, dict) else enumerate(dynamic_dims or ())
        self._dynamic = {
            n % native.dim(): dim for n, dim in dims if not isinstance(dim, int | None) and dim != Dim.STATIC
        }
        if self._dynamic:
            self.tensors += (arrays[-1].new_empty((0, *self.shape), dtype=torch.float32),)
        self._first_dense = native.dim() - native.dense_dim()
        self._relies_on_order = False

    def dynamic_shapes(self) -> tuple[dict[int, Any], ...]:
        """For each of `tensors`, as an input."""
        *indices, values = self.tensors[: len(self.names)]
        if (count := indices[-1].size(-1)) < 2:
            raise ValueError(
                f"export: a sparse example needs 2 entries for their number to be dynamic, but has {count}"
            )
        batch_dims = 0 if self.layout == COO else indices[0].dim() - 1
        specs: list[dict[int, Any]] = [dict.fromkeys(range(batch_dims), Dim.AUTO) for _ in self.names]
        if self.layout != COO:
            rows = self._dynamic.get(batch_dims + (self.layout in (CSC, BSC)))
            is_named = isinstance(rows, Dim) and self.layout in (CSR, CSC)
            specs[0][batch_dims] = rows + 1 if is_named else Dim.AUTO  # type: ignore[operator]
        specs[-2][indices[-1].dim() - 1] = specs[-1][batch_dims] = Dim.DYNAMIC
        for n in self._dynamic:
            if n >= self._first_dense:
                specs[-1][values.dim() - len(self.shape) + n] = Dim.DYNAMIC
        return (*specs, *([{n + 1: dim for n, dim in self._dynamic.items()}] if self._dynamic else []))

    def _claim(self) -> bool:
        self._relies_on_order = self.is_coalesced
        return self.is_coalesced

    def assemble(self, tensors: Sequence[Tensor]) -> SparseTensor:
        """From the stand-ins for `tensors`."""
        shape = tensors[-1].shape[1:] if self._dynamic else self.shape
        *indices, values = tensors[: len(self.names)]
        check(indices[-1].size(-1) == values.size(0 if self.layout == COO else indices[0].dim() - 1))
        for size, given in zip(shape[self._first_dense :][::-1], values.shape[::-1], strict=False):
            check(size == given)
        if self.layout == COO:
            pattern = Pattern.coo(indices[0], shape[: self._first_dense], False)
        else:
            pattern, values = compressed.from_arrays(self.layout, shape, *indices, values, False)  # type: ignore[call-arg, arg-type]
            check(indices[0].size(-1) == pattern.compressed_shape[-1] + 1)
        self._pattern = dataclasses.replace(pattern, coalesced=self._claim)
        self._assembled = from_values(self._pattern, values)
        self._values = self._assembled._stored
        return self._assembled

    def require_same_pattern(self, name: str, now: Any = None) -> None:
        """A program can write to the values alone. `now` is what the model holds in the tensor's place."""
        a = self._assembled
        if a._pattern is not self._pattern or a._stored is not self._values or not (now is None or now is a):
            raise NotImplementedError(
                f"export: the model gives {name} new entries, which a program cannot store; return them"
            )

    def check_indices(self) -> None:
        dataclasses.replace(self._pattern, coalesced=False).checked()

    def check_order(self) -> None:
        """After the model has run, when it is known whether it relied on the example being coalesced."""
        if self._relies_on_order:
            dataclasses.replace(self._pattern, coalesced=True).checked()
