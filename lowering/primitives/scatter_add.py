"""scatter_add: dense[coordinates[k]] += alpha * weights[k] * x[sources[k]], touching no other element.

The terms of one position are summed in float32 or wider, and rounded once.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, Spec, cost_of, count_distinct, counted, size_of, total
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.updates import Terms, Update
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids, ids_or_error
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.library import define, needs_autograd
from sparse_dispatch.lowering.primitives.update_rows import update_cost, update_rows
from sparse_dispatch.lowering.torch_internals import functorch_is_active


def _add(g: Any, dense: Any, alpha: Any) -> tuple[Any]:
    return (dense + g * alpha,)


def _checked(ids: Tensor, size: int, dim: int) -> Tensor:
    if runs_triton(ids.device):
        return asserted_ids(ids, size, torch.int64, "scatter_add: an index")
    problem = f"scatter_add: index {{}} is out of range for dimension {dim}, of size {size}".format
    return ids_or_error(ids, size, torch.int64, problem)


def _flat_positions(coordinates: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    total = torch.zeros_like(coordinates[0], dtype=torch.int64)
    for dim, (ids, size) in enumerate(zip(coordinates, sizes, strict=True)):
        total.add_(_checked(ids, size, dim), alpha=math.prod(sizes[dim + 1 :]))
    return total


def add_terms(
    dense: Tensor,
    coordinates: Sequence[Tensor],
    sources: Tensor | None,
    weights: Tensor | None,
    x: Tensor,
    alpha: Any,
) -> None:
    dims = len(coordinates)
    sizes, width = dense.shape[:dims], math.prod(dense.shape[dims:])
    if x.shape[1:] != dense.shape[dims:]:
        raise OperandError(f"scatter_add: terms of shape {tuple(x.shape)} do not fit {tuple(dense.shape)}")
    if dense.numel() and any(
        n > 1 and step == 0 for n, step in zip(dense.shape, dense.stride(), strict=True)
    ):
        raise OperandError("add_: an expanded tensor cannot be written to; call clone() first")
    x = x.reshape(x.size(0), width)
    is_table = dense.is_contiguous() and not dense.is_conj()
    # update_rows checks the ids of a table.
    ids = coordinates[0].long() if is_table and dims == 1 else _flat_positions(coordinates, sizes)
    if is_table:
        table = dense.detach().view(math.prod(sizes), width)
        update_rows(_add, [Update(Terms(ids, sources, weights, x), [table], [alpha])])
        return
    # The touched rows are gathered, updated and put back. Each repeat stands for the first of its kind.
    first = torch.searchsorted(ordered := ids.sort().values, ids)
    touched = dense.detach()[tuple(ordered // math.prod(sizes[d + 1 :]) % sizes[d] for d in range(dims))]
    touched = touched.contiguous()
    update_rows(_add, [Update(Terms(first, sources, weights, x), [touched.view(len(ids), width)], [alpha])])
    dense.detach()[tuple(coordinates)] = touched[first]


def _on_copy(dense: Tensor, *rest: Any) -> Tensor:
    result = dense.clone(memory_format=torch.contiguous_format)
    add_terms(result, *rest)
    return result


_TERMS = "Tensor[] coordinates, Tensor? sources, Tensor? weights, Tensor x, Scalar alpha"

OPERATOR = define(
    f"scatter_add(Tensor dense, {_TERMS}) -> Tensor", _on_copy, lambda dense, *_: dense.new_empty(dense.shape)
)

# Not differentiable.
IN_PLACE_OPERATOR = define(f"scatter_add_(Tensor(a!) dense, {_TERMS}) -> ()", add_terms, lambda *_: None)


class _ScatterAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, x: Tensor, alpha: Any, in_place: bool, *coordinates: Tensor) -> Any:
        ctx.alpha, ctx.dtype = alpha, x.dtype
        ctx.save_for_backward(*coordinates)
        if not in_place:
            return OPERATOR(dense, coordinates, None, None, x, alpha)
        IN_PLACE_OPERATOR(dense, coordinates, None, None, x, alpha)
        ctx.mark_dirty(dense)
        return dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        coordinates, grad_x = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            grad_x = grad[coordinates].to(accumulation_dtype(grad.dtype)) * ctx.alpha.conjugate()
            grad_x = grad_x if ctx.dtype.is_complex or not grad_x.is_complex() else grad_x.real
        return grad, grad_x, None, None, *(None for _ in coordinates)


def scatter_add(
    dense: Tensor, coordinates: Sequence[Tensor], x: Tensor, alpha: Any = 1, in_place: bool = False
) -> Tensor:
    """Differentiable."""
    result: Tensor = dense
    if functorch_is_active():
        result = (Tensor.index_put_ if in_place else Tensor.index_put)(
            dense, tuple(coordinates), (x * alpha).to(dense.dtype), True
        )
    elif needs_autograd(dense, x):
        result = _ScatterAdd.apply(dense, x, alpha, in_place, *coordinates)
    elif in_place:
        IN_PLACE_OPERATOR(dense, coordinates, None, None, x, alpha)
    else:
        result = OPERATOR(dense, coordinates, None, None, x, alpha)
    return result


@cost_of(IN_PLACE_OPERATOR)
def _in_place_cost(
    result: Any, dense: Any, coordinates: Any, sources: Any, weights: Any, x: Any, alpha: Any
) -> Cost:
    rows = counted("distinct", count_distinct, dense, *coordinates)
    table: Any = Spec((math.prod(dense.shape[: len(coordinates)]), math.prod(x.shape[1:])), dense.itemsize)
    terms = Terms(coordinates[0], sources, weights, x)
    cost = update_cost(_add, Update(terms, [table], [alpha]), rows)
    return cost._replace(bytes_read=cost.bytes_read + size_of(coordinates[1:]))


@cost_of(OPERATOR)
def _cost(result: Any, dense: Any, *terms: Any) -> Cost:
    return total([Cost(0, size_of(dense), size_of(result)), _in_place_cost(None, dense, *terms)])
