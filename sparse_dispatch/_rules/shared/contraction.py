"""A product of two tensors in Einstein's notation, of which one or both are sparse."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from sparse_dispatch._core.entries import group_by, summable, take_rows, to_dense, zero_ids
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import differ, same_shape
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.broadcast import before_broadcast, broadcast
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.indices import expand_offsets
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce
from sparse_dispatch.lowering.primitives.sparse_product import Matrix, sparse_product
from sparse_dispatch.lowering.torch_internals import surely

Labels = Sequence[Hashable]
Sizes = dict[Hashable, int]


class _Sparse:
    """An operand without the dimensions that it broadcasts along."""

    def __init__(self, a: SparseTensor, labels: Labels, sizes: Sizes, spread: bool) -> None:
        a = summable(before_broadcast(a))
        listing = Listing.of(a, a.dim() if spread else 0)
        varying = _varying(a, labels, sizes)
        self.ids = {label: t for label, t in zip(labels, listing.ids, strict=False) if label in varying}
        dense = labels[len(listing.ids) :]
        self.dense_labels = [label for label in dense if label in varying]
        self.values = listing.values.squeeze([1 + i for i, label in enumerate(dense) if label not in varying])
        self.ordered, self._sizes = listing.ordered, sizes

    def among(self, labels: Labels) -> tuple[list[Tensor], list[int]]:
        return [self.ids[label] for label in labels], [self._sizes[label] for label in labels]

    def flat_ids(self, labels: Labels) -> Tensor:
        return ravel(*self.among(labels)) if labels else zero_ids(self.values)


def _varying(x: Tensor, labels: Labels, sizes: Sizes) -> list[Hashable]:
    return [
        label
        for label, n in zip(labels, x.shape, strict=True)
        if not surely(n == 1) or surely(sizes[label] == 1)
    ]


def _merged(x: Tensor, labels: Labels, front: Labels, back: Labels, sizes: Sizes) -> Tensor:
    """The `front` dimensions as one, then the `back` ones. It sums over the others."""
    if others := [dim for dim, label in enumerate(labels) if label not in (*front, *back)]:
        x = x.sum(others, dtype=accumulation_dtype(x.dtype))
    labels = [label for label in labels if label in (*front, *back)]
    x = x.permute([labels.index(label) for label in (*front, *back)])
    return x.reshape(math.prod(sizes[label] for label in front), *(sizes[label] for label in back))


def _with_dense(a: _Sparse, x: Tensor, labels: Labels, output: Labels, sizes: Sizes) -> tuple[Tensor, Labels]:
    """Sums over a sparse dimension, so the result is dense."""
    shared = [label for label in a.ids if label in labels]
    rows = [label for label in output if label in a.ids]
    columns = [label for label in output if label in labels and label not in a.ids]
    x = _merged(x, labels, shared, columns, sizes)
    x, count = x.reshape(x.size(0), math.prod(x.shape[1:])), math.prod(sizes[label] for label in rows)
    wide = accumulation_dtype(x.dtype)
    product = segment_reduce(Entries(a.flat_ids(rows), a.flat_ids(shared)), a.values, x, count, wide)
    return product.view([sizes[label] for label in (*rows, *columns)]), [*rows, *columns]


def _at_entries(a: _Sparse, x: Tensor, labels: Labels, output: Labels, sizes: Sizes) -> tuple[Tensor, Labels]:
    """Keeps every sparse dimension, so each entry is a dense product of its own."""
    shared = [label for label in a.ids if label in labels]
    rest = [label for label in labels if label not in shared]
    kept = [label for label in output if label in (*a.dense_labels, *rest)]
    wide = accumulation_dtype(x.dtype)
    x = _merged(x.to(wide), labels, shared, rest, sizes)
    numbers = {label: i + 1 for i, label in enumerate(sizes)}
    mine, theirs, result = ([numbers[label] for label in group] for group in (a.dense_labels, rest, kept))
    x, theirs = (take_rows(x, a.flat_ids(shared)), [0, *theirs]) if shared else (x[0], theirs)
    with torch.autocast(x.device.type, enabled=False):
        values = torch.einsum(a.values.to(wide), [0, *mine], x, theirs, [0, *result])
    ids, shape = a.among(list(a.ids))
    return Listing(tuple(shape), tuple(ids), values, a.ordered).tensor(Format()), [*a.ids, *kept]


def _with_sparse(a: _Sparse, b: _Sparse, output: Labels, sizes: Sizes) -> tuple[Tensor, Labels]:
    """As one product of matrices whose rows, columns and inner dimension are the positions in use."""
    row_labels = [label for label in output if label in a.ids]
    column_labels = [label for label in output if label in b.ids and label not in a.ids]
    shared = [label for label in a.ids if label in b.ids]
    rows, columns = group_by(*a.among(row_labels), a.values), group_by(*b.among(column_labels), b.values)
    both = [torch.cat([a.ids[label], b.ids[label]]) for label in shared]
    inner = group_by(both, a.among(shared)[1], torch.cat([zero_ids(a.values), zero_ids(b.values)]))
    left, right = inner.of_each_entry().split([a.values.size(0), b.values.size(0)])
    product = sparse_product(
        Matrix(rows.of_each_entry(), left, "coo", a.values),
        Matrix(right, columns.of_each_entry(), "coo", b.values),
        *(groups.distinct.size(1) for groups in (rows, inner, columns)),
    )
    row = expand_offsets(product.row, product.col.size(0))
    ids = (*(t[row] for t in rows.distinct.unbind()), *(t[product.col] for t in columns.distinct.unbind()))
    labels = [*row_labels, *column_labels]
    return Listing(tuple(sizes[label] for label in labels), ids, product.values, True).tensor(
        Format()
    ), labels


def _sizes_of(name: str, operands: Sequence[tuple[Tensor, Labels]]) -> Sizes:
    sizes: Sizes = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            if surely(sizes.setdefault(label, size) == 1):
                sizes[label] = size
            elif not surely(size == 1) and differ(size, sizes[label]):
                shapes = " and ".join(str(tuple(x.shape)) for x, _ in operands)
                raise OperandError(
                    f"{name}: shapes {shapes} do not fit; one dimension has sizes {sizes[label]} and {size}"
                )
    return sizes


def _arranged(x: Tensor, labels: Labels, output: Labels, sizes: Sizes) -> Tensor:
    x = x.permute([labels.index(label) for label in output if label in labels])
    shape = [sizes[label] for label in output]
    if len(labels) < len(output):
        x = x.reshape([sizes[label] if label in labels else 1 for label in output])
    if isinstance(x, SparseTensor):
        return broadcast(x, shape)
    return (x if same_shape(x.shape, shape) else x.expand(shape)).contiguous()


def contract(
    name: str, left: Tensor, left_labels: Labels, right: Tensor, right_labels: Labels, output: Labels
) -> Tensor:
    """In the accumulation dtype. No operand may have a label twice.

    The result is sparse if both operands are, or if it keeps all of several sparse dimensions.
    """
    sizes = _sizes_of(name, [(left, left_labels), (right, right_labels)])
    if not isinstance(left, SparseTensor):
        left, left_labels, right, right_labels = right, right_labels, left, left_labels
    assert isinstance(left, SparseTensor)
    keeps_entries = all(label in output for label in left_labels[: left._sparse_dims])
    a = _Sparse(left, left_labels, sizes, spread=isinstance(right, SparseTensor) or not keeps_entries)
    if isinstance(right, SparseTensor):
        b = _Sparse(right, right_labels, sizes, spread=True)
        used, (result, labels) = list(b.ids), _with_sparse(a, b, output, sizes)
    else:
        used = _varying(right, right_labels, sizes)
        x = right.squeeze([dim for dim, label in enumerate(right_labels) if label not in used])
        result, labels = (_at_entries if keeps_entries else _with_dense)(a, x, used, output, sizes)
        if isinstance(result, SparseTensor) and left._sparse_dims < 2:
            result = to_dense(result)
    if unseen := [label for label in sizes if label not in (*a.ids, *a.dense_labels, *used, *output)]:
        result = result * math.prod(sizes[label] for label in unseen)  # a sum over a broadcast
    return _arranged(result, labels, output, sizes)
