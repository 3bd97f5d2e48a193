"""A sparse tensor as plain tensors, and back."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._autograd import from_values, values_of
from sparse_dispatch._layout import NAMES
from sparse_dispatch._pattern import Pattern
from sparse_dispatch._tensor import SparseTensor


def index_parts(pattern: Pattern) -> tuple[Tensor, ...]:
    return pattern.indices if pattern.matrix is None else (pattern.matrix,)


def pattern_from(
    layout: str, shape: Sequence[int], indices: Sequence[Tensor], coalesced: bool | Callable[[], bool]
) -> Pattern:
    if indices[0].dim() == 2:
        return Pattern.coo(indices[0], shape, coalesced)
    return Pattern(getattr(torch, f"sparse_{layout}"), tuple(shape), tuple(indices), coalesced)


def assemble_input(
    layout: str,
    shape: Sequence[int],
    indices: Sequence[Tensor],
    coalesced: bool | Callable[[], bool],
    values: Tensor,
) -> SparseTensor:
    a = from_values(pattern_from(layout, shape, indices, coalesced), values)
    a._contents.is_graph_input = True
    return a


def disassemble(a: SparseTensor) -> tuple[Tensor | int, ...]:
    return (values_of(a), *a._pattern.shape, *index_parts(a._pattern))


class Form(NamedTuple):
    """What `disassemble` leaves out."""

    layout: str
    sparse_dims: int
    coalesced: bool
    part_count: int

    @staticmethod
    def of(pattern: Pattern) -> "Form":
        dims = len(pattern.shape)
        return Form(NAMES[pattern.layout], dims, pattern.is_coalesced, 1 + dims + len(index_parts(pattern)))

    def assemble(self, values: Tensor, *rest: Tensor | int) -> SparseTensor:
        shape, indices = rest[: self.sparse_dims], rest[self.sparse_dims :]
        return from_values(pattern_from(self.layout, shape, indices, self.coalesced), values)  # type: ignore[arg-type]
