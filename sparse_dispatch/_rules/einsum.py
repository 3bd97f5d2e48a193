"""`einsum`, and the products that are simplest in its notation."""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.operands import differ, listed, wrap_dims
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import check_shapes, operands_of
from sparse_dispatch._rules.shared.contraction import Labels, contract
from sparse_dispatch.lowering.dtypes import accumulation_dtype, is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import hint_of, surely

_UNKNOWN_SIZE = 1000  # in place of one that depends on the data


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


Term = tuple[Tensor, list[Hashable]]


def _work_of(pair: Sequence[Term], kept: Labels) -> float:
    """About how many numbers contracting the pair computes and stores, if entries are spread evenly."""
    sizes: dict[Hashable, int] = {}
    density = 1.0
    for x, labels in pair:
        hints = [hint_of(n) or _UNKNOWN_SIZE for n in x.shape]
        sizes |= {label: max(n, sizes.get(label, 1)) for label, n in zip(labels, hints, strict=True)}
        if isinstance(x, SparseTensor):
            density *= (hint_of(x._stored.numel()) or _UNKNOWN_SIZE) / math.prod(hints)
    sparse = [labels for x, labels in pair if isinstance(x, SparseTensor)]
    is_dense = not sparse or (len(sparse) == 1 and not {*sparse[0]} <= {*kept})
    return density * math.prod(sizes.values()) + is_dense * math.prod(sizes[label] for label in kept)


def _in_pairs(terms: list[Term], output: Labels) -> Tensor:
    """The cheapest pair first."""
    dtype = operands_of("einsum", terms[0][0], terms[0][0])[0].dtype
    wide = accumulation_dtype(dtype) if is_inexact(dtype) else torch.int64
    terms = [(operands_of("einsum", x, terms[0][0])[0].to(wide), labels) for x, labels in terms]

    def split(chosen: Sequence[int]) -> tuple[list[Term], list[Hashable], list[Term]]:
        pair, rest = [terms[n] for n in chosen], [term for n, term in enumerate(terms) if n not in chosen]
        needed = {*output, *(label for _, labels in rest for label in labels)}
        pair.sort(key=lambda term: not isinstance(term[0], SparseTensor))  # so that dense dimensions go last
        kept = [label for label in dict.fromkeys(pair[0][1] + pair[1][1]) if label in needed]
        return pair, kept if rest else list(output), rest

    while len(terms) > 1:
        options = map(split, itertools.combinations(range(len(terms)), 2))
        ((a, a_labels), (b, b_labels)), kept, rest = min(options, key=lambda x: _work_of(*x[:2]))
        with torch.autocast(a.device.type, enabled=False):
            if isinstance(a, SparseTensor) or isinstance(b, SparseTensor):
                product = contract("einsum", a, a_labels, b, b_labels, kept)
            else:
                numbers = list(dict.fromkeys(a_labels + b_labels))
                left, right, result = ([*map(numbers.index, x)] for x in (a_labels, b_labels, kept))
                product = torch.einsum(a, left, b, right, result)
        terms = [(product, kept), *rest]
    return terms[0][0].to(dtype)


@implements("linalg_multi_dot")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    labels: list[list[Hashable]] = [[n, n + 1] for n in range(len(tensors))]
    labels[0], labels[-1] = labels[0][-tensors[0].dim() :], labels[-1][: tensors[-1].dim()]
    if len(tensors) < 2 or any(x.dim() != len(own) for x, own in zip(tensors, labels, strict=True)):
        raise OperandError(
            "multi_dot: needs two or more matrices, of which the first and last may be vectors"
        )
    for left, right in itertools.pairwise(tensors):
        check_shapes("multi_dot", left, right, None)
    ends = [label for label in (0, len(tensors)) if label in labels[0] + labels[-1]]
    return _in_pairs(list(zip(tensors, labels, strict=True)), ends)


implements("chain_matmul")(lambda *matrices: multi_dot(listed(matrices)))


@implements("einsum")
def einsum(equation: str, *operands: Any) -> Any:
    tensors = listed(operands)
    labels, output = _parse(equation, tensors)
    terms = list(map(_without_repeats, tensors, labels))
    if len(terms) > 2:
        return _in_pairs(terms, output)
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
