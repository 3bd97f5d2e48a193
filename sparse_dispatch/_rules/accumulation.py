"""Adding a sparse tensor into a dense one, and gradients into each other. Only stored positions change."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient, values_of
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.operands import same_device, same_shape
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import RULES_BELOW_AUTOGRAD, implements
from sparse_dispatch._core.table_gradient import (
    Pending,
    are_alike_and_pending,
    concatenated,
    hold,
    pending_of,
    pending_on_gpu,
    sums_of,
)
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives import scatter_add
from sparse_dispatch.lowering.torch_internals import (
    assert_in_graph,
    current_backward_node,
    current_backward_pass,
    has_plain_storage,
    is_readable,
    is_traced,
)


def fits(dense: Any, a: Any, alpha: Any) -> bool:
    """Whether dense + alpha * a has the shape and dtype of `dense`, which our kernels can add in."""
    return (
        isinstance(a, SparseTensor)
        and isinstance(dense, Tensor)
        and not (isinstance(dense, SparseTensor) or is_sparse(dense))
        and isinstance(alpha, int | float | torch.SymFloat)
        and same_shape(dense.shape, a.shape)
        and dense.is_floating_point()
        and (pending_of(a) is not None or a._sparse_dims > 0)
        and a.is_floating_point()
    )


def add_to_dense(dense: Tensor, a: SparseTensor, alpha: Any, in_place: bool) -> Tensor:
    same_device("add", dense, a)
    pending = pending_of(a)
    if pending is None or tracks_gradient(dense) or tracks_gradient(a):
        return scatter_add.scatter_add(dense, a._pattern.coordinates(), values_of(a), alpha, in_place)
    ids, *rest = concatenated(pending.parts, padded=has_plain_storage(dense) and dense.is_contiguous())
    operator = scatter_add.IN_PLACE_OPERATOR if in_place else scatter_add.OPERATOR
    result = operator(dense, [ids], *rest, alpha)
    return dense if in_place else result


def pending_sum(a: Any, b: Any, alpha: Any) -> Pending | None:
    """The sum of two gradients of a table that nobody has looked at; see Note [Pending gradients]."""
    left, right = pending_of(a), pending_of(b)
    if not (left and right and are_alike_and_pending(a, b)) or isinstance(alpha, Tensor) or alpha != 1:
        return None
    return Pending(left.rows, left.dtype, left.parts + right.parts)


def _lies_on_pattern(dense: Any, a: Tensor) -> bool:
    if type(dense) is not Tensor or not isinstance(a, SparseTensor) or not is_readable(dense):
        return False
    if not same_shape(dense.shape, a.shape) or tracks_gradient(dense) or dense.device != a.device:
        return False
    return bool(dense.count_nonzero() == dense.sparse_mask(a).count_nonzero())


@implements("add_")
def add_(input: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    if isinstance(alpha, Tensor) and not alpha.requires_grad and not is_traced(alpha):
        alpha = alpha.item()  # a learning rate
    if fits(input, other, alpha):
        if input.is_leaf and tracks_gradient(input):
            raise RuntimeError("add_: a leaf tensor that requires grad cannot be changed in place")
        return add_to_dense(input, other, alpha, in_place=True)
    if isinstance(input, SparseTensor) and (total := pending_sum(input, other, alpha)):
        parts = tuple(part for part in total.parts if part.nnz)
        # Merged, so that any number of micro-batches take no more room than their distinct rows. Padded sums
        # are smaller than their terms only when there are more of those than the table has rows.
        is_small = total.is_on_gpu and sum(part.nnz for part in parts) <= 2 * total.rows
        return hold(
            input, total.holding(*parts) if len(parts) == 1 or (parts and is_small) else total.merged()
        )
    if _lies_on_pattern(other, input):  # as the steps of LBFGS do
        return input.add_(other.sparse_mask(input), alpha=alpha)
    return NotImplemented


@implements("sub_", "subtract_")
def sub_(input: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    return add_(input, other, alpha=-alpha)


def _is_real_number(x: Any) -> bool:
    if type(x) is Tensor:
        return not (x.dim() or x.is_complex() or is_sparse(x) or tracks_gradient(x))
    return isinstance(x, int | float)


def _scale(operation: Callable[..., Tensor], input: Any, other: Any, **options: Any) -> Any:
    """As clipping and averaging do; see Note [Pending gradients]."""
    if options or not (pending := pending_on_gpu(input)) or not _is_real_number(other):
        return NotImplemented
    wide = accumulation_dtype(pending.dtype)
    return hold(
        input, pending.holding(*(t._replace(x=operation(t.x.to(wide), other)) for t in pending.parts))
    )


implements("mul_")(functools.partial(_scale, torch.mul))
implements("div_")(functools.partial(_scale, torch.div))


@implements("clamp_")
def clamp_(input: Any, min: Any = None, max: Any = None) -> Any:
    keeps_zero = isinstance(min, int | float) and isinstance(max, int | float) and min <= 0 <= max
    if not (keeps_zero and (pending := pending_on_gpu(input))):
        return NotImplemented
    sums = sums_of(input)
    return hold(input, pending.holding(sums._replace(x=sums.x.clamp(min, max))))


def _on_same_pattern(grad: SparseTensor, new: SparseTensor) -> SparseTensor:
    """On a GPU each gradient of a parameter has its own copy of borrowed indices. Comparing would wait."""
    is_parameter = isinstance(getattr(current_backward_node(), "variable", None), torch.nn.Parameter)
    if pending_of(grad) or pending_of(new) or not (is_parameter and runs_triton(grad.device)):
        return new
    if not grad._pattern.has_origin_of(new._pattern):
        return new
    problem = "a parameter's indices were rewritten while its gradient was adding up; call zero_grad() first"
    for before, now in zip(grad._pattern.indices, new._pattern.indices, strict=True):
        assert_in_graph((before == now).all(), problem)
    return from_values(grad._pattern, new._stored)


@implements("add_", table=RULES_BELOW_AUTOGRAD)
def accumulate_gradient(grad: Tensor, new: Tensor, *, alpha: Any = 1) -> Tensor:
    """Autograd adds a dense gradient in place even to a sparse one, which must then store everything."""
    if isinstance(grad, SparseTensor) and grad._contents.stored_in == current_backward_pass():
        table = getattr(current_backward_node(), "variable", None)
        if isinstance(table, Tensor) and table.grad is grad:  # see Note [Stored gradients]
            if both := pending_sum(grad, new, alpha):
                return hold(grad, both)
            if not is_sparse(new):
                table.grad = torch.add(new, grad)
                return grad
    if isinstance(grad, SparseTensor) and isinstance(new, SparseTensor):
        new = _on_same_pattern(grad, new)
    if not isinstance(grad, SparseTensor) or not isinstance(new, Tensor) or is_sparse(new):
        return grad.add_(new, alpha=alpha)
    total, pattern = torch.add(grad, new, alpha=alpha), grad._pattern
    everything = total.new_ones(pattern.shape, dtype=torch.bool).nonzero().t().contiguous()
    values = total.flatten(0, len(pattern.shape) - 1)
    return grad.copy_(from_values(Pattern.coo(everything, pattern.shape, True), values))
