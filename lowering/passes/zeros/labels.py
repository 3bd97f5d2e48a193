"""Names for the dimensions of tensors, as in an einsum whose subscripts may be index tensors.

Note [Labels]
A dimension is a run of labels, as a view merges them; one of size 1 has none. A *free* label runs over its
size. An *indexed* one takes its value from an integer tensor, which has free labels itself. So `w[ids[t], d]`
is a tensor with two labels, the first indexed. A tensor that lacks a label is broadcast along it.

Where a view divides a label, the label is split in place, for all who hold it. They then see its parts.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from sparse_dispatch.lowering.passes.edges.forms import Size


class Label:
    """If it has an index, its value is index // divisor % size."""

    def __init__(self, size: Size, index: "Labelled | None" = None, divisor: Size = 1, whole: Size = None):
        self.size, self.index, self.divisor = size, index, divisor
        self.whole = size if whole is None else whole  # the bound of the index
        self.parts: tuple[Label, ...] = ()

    def split(self, outer: Size, inner: Size) -> None:
        self.parts = (
            Label(outer, self.index, self.divisor * inner, self.whole),
            Label(inner, self.index, self.divisor, self.whole),
        )


Dims = tuple[tuple[Label, ...], ...]
Renaming = Mapping[Label, Label]


class Labelled(NamedTuple):
    node: Node
    dims: Dims


def parts_of(labels: Iterable[Label]) -> list[Label]:
    return [part for label in labels for part in (parts_of(label.parts) if label.parts else [label])]


def labels_in(dims: Iterable[Iterable[Label]]) -> list[Label]:
    return [label for dim in dims for label in parts_of(dim)]


def joined(*lists: Iterable[Label]) -> list[Label]:
    return list(dict.fromkeys(labels_in(lists)))


def without(labels: Iterable[Label], *others: Iterable[Label]) -> list[Label]:
    dropped = set(labels_in(others))
    return [label for label in parts_of(labels) if label not in dropped]


def within(labels: Iterable[Label], others: Iterable[Label]) -> list[Label]:
    kept = set(parts_of(others))
    return [label for label in parts_of(labels) if label in kept]


def indexed_in(dims: Dims) -> list[Label]:
    return [label for label in labels_in(dims) if label.index]


def entries_of(dims: Dims) -> list[Label]:
    """The labels of the indices."""
    return joined(*(labels_in(label.index.dims) for label in labels_in(dims) if label.index))


def free_in(dims: Dims) -> list[Label]:
    """All that the elements at these dimensions run over."""
    return joined(entries_of(dims), without(labels_in(dims), indexed_in(dims)))


def hidden_in(dims: Dims) -> list[Label]:
    """The labels that only the indices have."""
    return without(entries_of(dims), labels_in(dims))


def count(labels: Iterable[Label]) -> Size:
    return math.prod(label.size for label in labels)


def fresh(shape: Sequence[Size]) -> Dims:
    return tuple(() if size == 1 else (Label(size),) for size in shape)


def one_each(labels: Iterable[Label]) -> Dims:
    return tuple((label,) for label in labels)


def _quotient(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    quotient = a / b
    return int(quotient) if quotient.is_Integer else quotient if quotient.is_integer else None


def regrouped(labels: Iterable[Label], shape: Sequence[Size]) -> Dims | None:
    """As a view to this shape groups them. None where it cuts across them, as 6 x 4 does across 4 x 6."""
    pending, dims = parts_of(labels), []
    for left in shape:
        dim = []
        while left != 1:
            if not pending:
                return None
            if (rest := _quotient(left, pending[0].size)) is not None:
                dim.append(pending.pop(0))
                left = rest
            elif (rest := _quotient(pending[0].size, left)) is not None:
                pending[0].split(left, rest)
                pending[:1] = pending[0].parts
            else:
                return None
        dims.append(tuple(dim))
    return None if pending else tuple(dims)


def paired(ours: Iterable[Label], theirs: Iterable[Label]) -> list[tuple[Label, Label]] | None:
    """The labels of two dimensions of one size, split until they are alike."""
    for _ in range(2):
        if regrouped(theirs, [label.size for label in parts_of(ours)]) is None:
            return None
        ours, theirs = theirs, ours
    a, b = parts_of(ours), parts_of(theirs)
    return list(zip(a, b, strict=True)) if [x.size for x in a] == [x.size for x in b] else None


def renaming_to(ours: Dims, theirs: Dims) -> Renaming | None:
    """From their labels to ours, if both stand for the same elements of a tensor."""
    renaming: dict[Label, Label] = {}
    pending = list(zip(ours, theirs, strict=True))
    while pending:
        if (pairs := paired(*pending.pop())) is None:
            return None
        for a, b in pairs:
            if renaming.setdefault(b, a) is not a or bool(a.index) != bool(b.index):
                return None
            if a.index and b.index:
                if (a.index.node, a.divisor) != (b.index.node, b.divisor):
                    return None
                pending += zip(a.index.dims, b.index.dims, strict=True)
    if any(label.parts for pair in renaming.items() for label in pair):
        return renaming_to(ours, theirs)  # a later pair has split an earlier one
    return renaming if len(set(renaming.values())) == len(renaming) else None


def renamed(x: Labelled, renaming: Renaming) -> Labelled:
    return Labelled(x.node, tuple(tuple(renaming.get(n, n) for n in parts_of(dim)) for dim in x.dims))
