"""The short way from a linear layer to its kernel, for inference on the CPU. See Note [Prepared calls]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import SHORTCUTS, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.kernels.cpu.packed_linear import prepared_layer
from sparse_dispatch.lowering.kernels.packing import can_pack, has_kernel
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.packed_linear import packed_pattern
from sparse_dispatch.lowering.primitives.prepared_call import MOST_CALLS
from sparse_dispatch.lowering.torch_internals import any_autocast_enabled, guard_for, watched_without_modes

_PLAIN = (Tensor, Parameter)


class _Layer(NamedTuple):
    packed: Tensor
    blocks: tuple[int, int, int]
    outputs: int
    inputs: int


def _layer_of(pattern: Pattern, outputs_dim: int) -> _Layer | None:
    """If each output's weights lie together, in blocks that the kernel takes."""
    if pattern.compressed_dim != outputs_dim or len(pattern.shape) != 2:
        return None
    step, (*sides, by_column) = -1 if outputs_dim else 1, pattern.block or (1, 1, outputs_dim)
    (height, breadth), (rows, columns) = sides[::step], pattern.grid[::step]
    if by_column != outputs_dim or not (has_kernel(height, breadth) and can_pack(rows, columns)):
        return None
    owned = pattern.owned()
    packed = packed_pattern(owned.offsets, owned.plain_ids, rows, columns)
    return _Layer(packed, (pattern.index_count, height, breadth), rows * height, columns * breadth)


def _is_dense(x: Any, dtype: torch.dtype) -> bool:
    return type(x) in _PLAIN and x.dtype == dtype and not (is_sparse(x) or x.is_mkldnn or x.is_nested)


def _first_call(x: Tensor, weight: SparseTensor, bias: Any, outputs_dim: int) -> Tensor | None:
    pattern, values, operands = weight._pattern, weight._stored, (x,) if bias is None else (x, bias)
    if not (
        values.dtype in FLOATS
        and values.dim() == 1
        and all(_is_dense(t, values.dtype) for t in operands)
        and can_skip_operators(values, *operands, *pattern.indices)
        and not (any_autocast_enabled() or tracks_gradient(weight))
        and (layer := _layer_of(pattern, outputs_dim))
        and x.shape[-1:] == (layer.inputs,)
        and (bias is None or bias.shape == (layer.outputs,))
        and (call := prepared_layer(layer.packed, layer.blocks, x, layer.outputs))
    ):
        return None
    if not pattern.borrowed and all(t.is_contiguous() for t in (values, *operands)):
        calls, needs_grad = pattern.prepared_calls, any(t.requires_grad for t in (weight, *operands))
        if len(calls) >= MOST_CALLS:
            calls.clear()
        calls[outputs_dim, bias is None, x.shape] = guard_for(weight, values, *operands), needs_grad, call
    return call(values.contiguous(), x.contiguous(), None if bias is None else bias.contiguous())


def product_with_layer(x: Any, weight: Any, bias: Any, outputs_dim: int) -> Tensor | None:
    if type(weight) is not SparseTensor or type(x) not in _PLAIN or x.is_nested:
        return None
    contents = weight._contents
    if contents.pending or weight._traced_values is not None or not runs_cpp(x):
        return None
    if prepared := contents.pattern.prepared_calls.get((outputs_dim, bias is None, x.shape)):
        (guard, needs_grad, call), values = prepared, contents.values
        if needs_grad and torch.is_grad_enabled():  # which a guard cannot tell
            return None
        fits = guard(weight, values, x) if bias is None else guard(weight, values, x, bias)
        if fits and not watched_without_modes():
            return call(values, x, bias)  # type: ignore[no-any-return]
    return _first_call(x, weight, bias, outputs_dim)


@implements("linear", table=SHORTCUTS)
def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return product_with_layer(x, weight, bias, 0)
