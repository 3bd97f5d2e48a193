"""A sparse tensor as plain tensors, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.layout import NAMES
from sparse_dispatch._core.pattern import Block, Claim, Pattern
from sparse_dispatch._core.tensor import SparseTensor


def assemble_input(
    layout: str,
    block: Sequence[Any] | None,
    even: bool,
    shape: Sequence[int] | Tensor,
    indices: Sequence[Tensor],
    coalesced: Claim,
    values: Tensor,
) -> SparseTensor:
    """A dynamic shape comes as that of an empty tensor, after its first dimension."""
    shape = shape.shape[1:] if isinstance(shape, Tensor) else shape
    a = from_values(
        Pattern.from_parts(layout, shape, indices, coalesced, Block(*block) if block else None, even), values
    )
    a._contents.is_graph_input = True
    return a


def disassemble(a: SparseTensor) -> tuple[Tensor | int, ...]:
    return (values_of(a), *a._pattern.shape, *a._pattern.index_parts)


class Form(NamedTuple):
    """What `disassemble` leaves out."""

    layout: str
    sparse_dims: int
    coalesced: bool
    block: Block | None
    even: bool
    part_count: int

    @staticmethod
    def of(pattern: Pattern) -> "Form":
        dims, count = len(pattern.shape), len(pattern.index_parts)
        return Form(
            NAMES[pattern.layout], dims, pattern.is_coalesced, pattern.block, pattern.even, 1 + dims + count
        )

    def pattern(self, *parts: Any) -> Pattern:
        """From all that follows the values."""
        shape, indices = parts[: self.sparse_dims], parts[self.sparse_dims :]
        return Pattern.from_parts(self.layout, shape, indices, self.coalesced, self.block, self.even)
