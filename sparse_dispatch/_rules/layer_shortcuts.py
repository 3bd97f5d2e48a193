"""The short way from a linear layer to its kernel, for inference on the CPU. See Note [Prepared calls]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import SHORTCUTS, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.kernels.cpu.packed_linear import packed_linear
from sparse_dispatch.lowering.kernels.packing import can_pack, has_kernel
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.packed_linear import packed_pattern
from sparse_dispatch.lowering.torch_internals import any_autocast_enabled, empty_on_cpu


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
    return (
        type(x) in (Tensor, Parameter) and x.dtype == dtype and x.layout == torch.strided and not x.is_nested
    )


def product_with_layer(x: Any, weight: Any, bias: Any, outputs_dim: int) -> Tensor | None:
    if type(weight) is not SparseTensor or weight._contents.pending or weight._traced_values is not None:
        return None
    pattern, values = weight._contents.pattern, weight._contents.values
    if not (
        (dtype := values.dtype) in FLOATS
        and _is_dense(x, dtype)
        and (bias is None or _is_dense(bias, dtype))
        and can_skip_operators(values, x, bias)
        and not (any_autocast_enabled() or (torch.is_grad_enabled() and tracks_gradient(weight)))
        and values.dim() == 1
    ):
        return None
    if (layer := pattern.prepared_calls.get(outputs_dim)) is None:
        layer = _layer_of(pattern, outputs_dim) if can_skip_operators(*pattern.indices) else None
        if layer is None:
            return None
        if not pattern.borrowed:
            pattern.prepared_calls[outputs_dim] = layer
    packed, blocks, outputs, inputs = layer
    shape = x.shape
    if not (shape and inputs and shape[-1] == inputs and (bias is None or bias.shape == (outputs,))):
        return None
    flat, bias = x if len(shape) == 2 else x.reshape(-1, inputs), None if bias is None else bias.contiguous()
    if len(shape) == 2:
        result = output = empty_on_cpu((shape[0], outputs), (outputs or 1, 1), dtype)
    else:
        output = (result := x.new_empty((*shape[:-1], outputs))).view(len(flat), outputs)
    return (
        result
        if packed_linear(packed, values.contiguous().view(blocks), flat, bias, IDENTITY, output)
        else None
    )


@implements("linear", table=SHORTCUTS)
def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return product_with_layer(x, weight, bias, 0)
