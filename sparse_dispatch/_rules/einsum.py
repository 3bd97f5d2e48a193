"""`einsum` of one or two operands, and the products that are simplest in its notation."""

import collections
import re
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from sparse_dispatch._core.operands import differ, listed, wrap_dims
from sparse_dispatch._core.registry import implements
from sparse_dispatch._rules.products import operands_of
from sparse_dispatch._rules.shared.contraction import Labels, contract
from sparse_dispatch.lowering.dtypes import is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import surely


def _labels(subscripts: str, rank: int) -> list[Hashable]:
    """The dimensions under an ellipsis are numbered from the right, so that they broadcast."""
    before, dots, after = subscripts.partition("...")
    hidden = rank - len(before + after)
    if not re.fullmatch("[a-zA-Z]*", before + after) or hidden < 0 or (hidden and not dots):
        raise OperandError(f"einsum: the subscripts {subscripts!r} do not fit {rank} dimensions")
    return [*before, *range(-hidden, 0), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[Hashable]], list[Hashable]]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise OperandError(f"einsum: {equation!r} has {len(terms)} terms for {len(operands)} operands")
    labels = [_labels(term, x.dim()) for term, x in zip(terms, operands, strict=True)]
    counts = collections.Counter(label for term in labels for label in term)
    hidden = sum(isinstance(label, int) for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(c for c, n in counts.items() if isinstance(c, str) and n == 1))
    result = _labels(output, len(output.replace("...", "")) + hidden * ("..." in output))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise OperandError(
            f"einsum: the result of {equation!r} has a subscript twice, or one that no operand has"
        )
    return labels, result


def _without_repeats(x: Tensor, labels: list[Hashable]) -> tuple[Tensor, list[Hashable]]:
    for second, label in enumerate(labels):
        if (first := labels.index(label)) < second:
            if differ(x.size(first), x.size(second)):
                raise OperandError(
                    f"einsum: subscript {label} has sizes {x.size(first)} and {x.size(second)}"
                )
            rest = [other for dim, other in enumerate(labels) if dim not in (first, second)]
            return _without_repeats(x.diagonal(0, first, second), [*rest, label])
    return x, labels


def _product(name: str, a: Tensor, a_labels: Labels, b: Tensor, b_labels: Labels, output: Labels) -> Tensor:
    a, b = operands_of(name, a, b)
    return contract(name, a, a_labels, b, b_labels, output).to(a.dtype)


@implements("einsum")
def einsum(equation: str, *operands: Any) -> Any:
    tensors = listed(operands)
    if len(tensors) > 2:
        return NotImplemented
    labels, output = _parse(equation, tensors)
    terms = list(map(_without_repeats, tensors, labels))
    if len(terms) == 2:
        alone = {*terms[0][1]} ^ {*terms[1][1]}
        alone -= {label for x, own in terms for label, n in zip(own, x.shape, strict=True) if surely(n == 1)}
        if not (is_inexact(tensors[0].dtype) or alone <= {*output}):  # dense operands go through sum() here
            terms = [(x.long(), own) for x, own in terms]
        return _product("einsum", *terms[0], *terms[1], output)
    x, own = terms[0]
    if summed := [dim for dim, label in enumerate(own) if label not in output]:
        x, own = x.sum(summed), [label for label in own if label in output]
    return x.permute([own.index(label) for label in output])


@implements("tensordot")
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, dims_other: Any = None) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims if dims_other is None else (dims, dims_other)
    dims = dims[0] if isinstance(dims, list) and len(dims) == 1 else dims
    left, right = dims if isinstance(dims, Sequence) else (range(-dims, 0), range(dims))
    left, right = wrap_dims("tensordot", left, a.dim()), wrap_dims("tensordot", right, b.dim())
    if len(left) != len(right):
        raise OperandError(f"tensordot: cannot pair {len(left)} dimensions with {len(right)}")
    b_labels = [left[right.index(dim)] if dim in right else a.dim() + dim for dim in range(b.dim())]
    output = [label for label in (*range(a.dim()), *b_labels) if label not in left]
    return _product("tensordot", a, range(a.dim()), b, b_labels, output)


@implements("inner")
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not (input.dim() and other.dim()):
        return input * other
    if differ(input.size(-1), other.size(-1)):
        raise OperandError(f"inner: shapes {tuple(input.shape)} and {tuple(other.shape)} end differently")
    return tensordot(input, other, ([-1], [-1]))


@implements("outer", "ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.dim(), vec2.dim()) != (1, 1):
        raise OperandError(f"outer: the operands must be 1-D, not {input.dim()}-D and {vec2.dim()}-D")
    return input.unsqueeze(1) * vec2


@implements("kron")
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    a, b = ((1,) * (rank - x.dim()) + tuple(x.shape) for x in (input, other))
    product = input.reshape([n for size in a for n in (size, 1)]) * other.reshape(
        [n for size in b for n in (1, size)]
    )
    return product.reshape([m * n for m, n in zip(a, b, strict=True)])
