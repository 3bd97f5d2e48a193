"""A layer's product for inference on the CPU; see Note [Packed patterns] in csrc/packed_pattern.h.

pack_pattern:  compressed rows as one array, which depends on the pattern alone and so may be a constant
packed_linear: activation(x @ W.T + bias), by the kernel that suits the number of rows of `x`

They have no derivatives: `block_linear` serves wherever one is taken, and on a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of, streaming
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.epilogue import parse_activation
from sparse_dispatch.lowering.kernels.cpu import pack_pattern, packed_linear
from sparse_dispatch.lowering.kernels.ownership import axis_of, is_owned
from sparse_dispatch.lowering.kernels.packing import can_pack, has_kernel, packed_words
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.primitives.matrix import with_epilogue
from sparse_dispatch.lowering.torch_internals import empty_on_cpu

_LAST = "sparse_dispatch_packed"


def packed_pattern(offsets: Tensor, ids: Tensor, rows: int, columns: int) -> Tensor:
    """The result is kept between calls, so nothing may write to it."""
    if (last := vars(ids).get(_LAST)) and last[0] is offsets and last[1] == (rows, columns):
        return last[2]  # type: ignore[no-any-return]
    count = ids.numel()
    if not (offsets.is_cpu and ids.is_cpu and can_pack(rows, columns) and count < 1 << 31):
        raise OperandError(f"pack_pattern: {count} entries of {rows} x {columns} on {ids.device} do not fit")
    row, col = axis_of(offsets, rows, count, True, "row"), axis_of(ids, columns, count, False, "column")
    packed = pack_pattern.pack_pattern(row, col)
    if is_owned(offsets) and is_owned(ids):  # a graph asks again in every call
        vars(ids)[_LAST] = offsets, (rows, columns), packed
    return packed


PACK = define(
    "pack_pattern(Tensor offsets, Tensor ids, SymInt rows, SymInt columns) -> Tensor",
    packed_pattern,
    lambda _, ids, rows, columns: ids.new_empty(packed_words(rows, columns, ids.size(0)), dtype=torch.int32),
)
cost_of(PACK)(streaming)


def _implementation(
    packed: Tensor, blocks: Tensor, x: Tensor, bias: Tensor | None, outputs: int, activation: str
) -> Tensor:
    dtype = x.dtype
    if (
        (x.dim(), blocks.dim(), blocks.dtype, packed.dtype) == (2, 3, dtype, torch.int32)
        and (bias is None or (bias.dtype == dtype and bias.shape == (outputs,) and bias.is_cpu))
        and (x.is_cpu and blocks.is_cpu and packed.is_cpu and dtype in FLOATS)
        and has_kernel(*blocks.shape[1:])
    ):
        output = empty_on_cpu((x.shape[0], outputs), (outputs or 1, 1), dtype)
        operands = packed.contiguous(), blocks.contiguous(), x, None if bias is None else bias.contiguous()
        if packed_linear.packed_linear(*operands, parse_activation(activation), output):
            return output
    given = ", ".join(f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in (blocks, x, bias) if t is not None)
    raise OperandError(f"packed_linear: the pattern does not fit {outputs} outputs from {given}")


OPERATOR = define(
    "packed_linear(Tensor packed, Tensor blocks, Tensor x, Tensor? bias, SymInt outputs, str activation)"
    " -> Tensor",
    _implementation,
    lambda packed, blocks, x, bias, outputs, activation: x.new_empty((x.size(0), outputs)),
)


@cost_of(OPERATOR)
def _cost(result: Any, packed: Any, blocks: Any, x: Any, bias: Any, outputs: Any, activation: str) -> Cost:
    """It reads the columns or the bitmask, and is charged for both."""
    flops = 2 * math.prod(blocks.shape) * x.shape[0] + (0 if bias is None else math.prod(result.shape))
    lookups = blocks.shape[0] if tuple(blocks.shape[1:]) == (1, 1) else 0
    cost = Cost(flops, size_of(packed, blocks, x, bias), size_of(result), lookups=lookups)
    return with_epilogue(cost, result, activation, ())
