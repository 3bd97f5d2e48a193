"""Choosing between entries, dropping them, and comparing whole tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced, without_repeats
from sparse_dispatch._core.native import contents_of, native_from
from sparse_dispatch._core.registry import RULES_BELOW_AUTOGRAD, implements
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.elementwise import as_dense, on_union, result_shape
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import is_readable


def _chosen(name: str, function: Any, condition: Any, if_true: Any, if_false: Any) -> Tensor:
    """function(condition, if_true, if_false), which is sparse if both choices, or the usual one, can be."""

    def is_mostly_zero(x: Any) -> bool:
        if isinstance(x, SparseTensor):
            return True
        is_number = not isinstance(x, Tensor) or (is_readable(x) and not (x.dim() or x.requires_grad))
        return is_number and bool(x == 0)

    operands, support = (condition, if_true, if_false), []
    if is_mostly_zero(if_false):
        if is_mostly_zero(if_true):
            support = [x for x in (if_true, if_false) if isinstance(x, SparseTensor)]
        if not support and isinstance(condition, SparseTensor):
            support = [x for x in (if_false, condition) if isinstance(x, SparseTensor)]
    if support:
        return on_union(name, function, operands, support)
    result_shape(name, operands)
    result: Tensor = function(*map(as_dense, operands))
    return result


@implements("where")
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return _chosen("where", torch.where, condition, input, other)


implements("Tensor.where")(lambda input, condition, other: where(condition, input, other))


@implements("masked_fill")
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _chosen("masked_fill", lambda mask, value, x: x.masked_fill(mask, value), mask, value, input)


@implements("dropout")
def dropout(
    input: SparseTensor, p: float = 0.5, training: bool = True, *, train: bool | None = None
) -> Tensor:
    """A dropped entry stays, as a stored zero."""
    training = training if train is None else train
    a = coalesced(input) if training else input
    return from_values(a._pattern, F.dropout(values_of(a), p, training))


@implements("sparse_mask")
def sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    if not isinstance(mask, SparseTensor):
        raise OperandError("sparse_mask: the mask must be sparse")
    if x.shape != mask.shape:
        raise OperandError(f"sparse_mask: the shapes {tuple(x.shape)} and {tuple(mask.shape)} differ")
    return without_repeats(mask._pattern, sample(x, mask._pattern))


@implements("sparse_mask", table=RULES_BELOW_AUTOGRAD)
def gradient_of_constructor(grad: Tensor, mask: Tensor) -> Tensor:
    """The backward of a native constructor reads one value for each of its entries, duplicates included."""
    if isinstance(mask, SparseTensor):
        return sparse_mask(grad, mask)
    pattern = contents_of(mask).pattern
    return native_from(pattern, sample(grad, pattern))


def _everywhere(name: str, agree: Any, a: Tensor, b: Tensor) -> bool:
    if isinstance(a, SparseTensor) and isinstance(b, SparseTensor):
        return not on_union(name, lambda x, y: ~agree(x, y), (a, b), (a, b)).any()
    return bool(agree(as_dense(a), as_dense(b)).all())  # as large as the dense operand


@implements("equal")
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and _everywhere("equal", torch.eq, input, other)


@implements("allclose")
def allclose(input: Tensor, other: Tensor, *args: Any, **options: Any) -> bool:
    return _everywhere("allclose", lambda a, b: torch.isclose(a, b, *args, **options), input, other)
