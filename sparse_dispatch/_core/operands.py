"""Checks of operands that many rules share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import check, surely


def differ(a: int, b: int) -> bool:
    """Whether two sizes differ. If only the data can tell, a compiled graph checks when it runs."""
    if isinstance(unequal := a != b, bool) or surely(unequal):
        return bool(unequal)
    check(a == b)
    return False


def same_device(name: str, a: Tensor, b: Tensor) -> None:
    if a.device != b.device:
        raise OperandError(f"{name}: the operands are on different devices, {a.device} and {b.device}")


def broadcast_shape(name: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    padded = zip((1,) * (rank - len(a)) + tuple(a), (1,) * (rank - len(b)) + tuple(b), strict=True)
    shape = []
    for dim, (m, n) in enumerate(padded):
        if not (surely(m == 1) or surely(n == 1)) and differ(m, n):
            raise OperandError(
                f"{name}: shapes {tuple(a)} and {tuple(b)} do not broadcast; dimension {dim} has sizes "
                f"{m} and {n}"
            )
        shape.append(n if surely(m == 1) else m)
    return tuple(shape)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(surely(m == n) for m, n in zip(a, b, strict=True))


def listed(arguments: Sequence[Any]) -> Sequence[Any]:
    """torch takes a list either as one argument or spread over several."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def shape_only(x: Any) -> Any:
    """A tensor on which a view operator checks its arguments and works out a shape, at no cost."""
    return torch.empty(x.shape, dtype=torch.bool, device="meta") if isinstance(x, Tensor) else x


def wrap_dim(name: str, dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"{name}: dimension {dim} is out of range for a tensor with {rank} dimensions")
    return int(dim) % rank  # a graph is traced for one dimension, even under dynamic=True


def wrap_dims(name: str, dims: Sequence[int], rank: int) -> list[int]:
    wrapped = [wrap_dim(name, dim, rank) for dim in dims]
    if len(set(wrapped)) != len(wrapped):
        raise OperandError(f"{name}: a dimension appears twice in {tuple(dims)}")
    return wrapped
