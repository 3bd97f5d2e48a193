"""Broadcasting to a larger shape. Unlike that of a dense tensor, the result is a copy."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparse_dispatch._core.operands import listed
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.broadcast import broadcast, target_shape
from sparse_dispatch._rules.shared.elementwise import result_shape
from sparse_dispatch.lowering.errors import OperandError


def _broadcast_to(
    name: str, input: Tensor, *sizes: Any, size: Sequence[int] | None = None, implicit: bool = False
) -> Tensor:
    shape = target_shape(name, input.shape, listed(sizes) if size is None else size)
    return broadcast(input, shape) if isinstance(input, SparseTensor) else input.expand(shape)


implements("broadcast_to", "_sparse_broadcast_to")(functools.partial(_broadcast_to, "broadcast_to"))
implements("expand")(functools.partial(_broadcast_to, "expand"))
implements("expand_as")(lambda input, other: _broadcast_to("expand_as", input, other.shape))


@implements("repeat")
def repeat(input: SparseTensor, *counts: Any, repeats: Sequence[int] | None = None) -> Tensor:
    repeats = listed(counts) if repeats is None else repeats
    if len(repeats) < input.dim() or any(count < 0 for count in repeats):
        raise OperandError(
            f"repeat: {tuple(repeats)} does not give a count for each of {input.dim()} dimensions"
        )
    pairs = list(zip(repeats, (1,) * (len(repeats) - input.dim()) + input.shape, strict=True))
    spaced: Tensor = input.to_sparse_coo().reshape([n for _, size in pairs for n in (1, size)]).clone()
    return spaced.expand([n for pair in pairs for n in pair]).reshape([count * size for count, size in pairs])


@implements("broadcast_tensors")
def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    shape = result_shape("broadcast_tensors", listed(tensors))
    return tuple(_broadcast_to("broadcast_tensors", x, shape) for x in listed(tensors))
