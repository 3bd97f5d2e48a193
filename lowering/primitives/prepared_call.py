"""segment_reduce for plain tensors, with all that does not depend on their contents looked up.

Note [Prepared calls]
The first product of a pattern with an operand of some shape finds its kernel and its arguments. Later ones
check a guard, and call the kernel. Backward does the same for the transpose.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.cpu.config import PreparedProduct
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import prepared_product, segment_reduce
from sparse_dispatch.lowering.torch_internals import Function

MOST_CALLS = 16  # for one pattern


class PreparedCall:
    """Differentiable in `x` alone. Its indices must be owned for that, and also unless they are CSR."""

    def __init__(self, entries: Entries, rows: int, columns: int) -> None:
        self._entries, self._rows, self._columns = entries, rows, columns
        self._forward: PreparedProduct | None = None
        self._backward: PreparedProduct | None = None

    def forward(self, weights: Tensor, x: Tensor) -> Tensor:
        x = x.contiguous()
        call = self._forward = self._forward or prepared_product(self._entries, weights, x, self._rows)
        result = call(weights, x) if call else None
        return segment_reduce(self._entries, weights, x, self._rows) if result is None else result

    def backward(self, weights: Tensor, grad: Tensor) -> Tensor:
        result, entries = None, self._entries.transposed()
        if can_skip_operators(grad):
            grad = grad.contiguous()
            call = self._backward = self._backward or prepared_product(entries, weights, grad, self._columns)
            result = call(weights, grad) if call else None
        return segment_reduce(entries, weights, grad, self._columns) if result is None else result

    def __call__(self, weights: Tensor, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, weights, self)  # type: ignore[no-any-return]
        return self.forward(weights, x)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, call: PreparedCall) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(weights)
        return call.forward(weights, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.call.backward(ctx.saved_tensors[0].contiguous(), grad), None, None
