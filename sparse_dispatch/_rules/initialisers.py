"""Random numbers in place, and `nn.init`. They fill the stored entries, and leave the pattern as it is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.inplace import overwrite
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.assignment import assign
from sparse_dispatch._rules.shared.broadcast import lifted, target_shape
from sparse_dispatch.lowering.errors import OperandError

_DISTRIBUTIONS = "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_"


def _filled(name: str, a: Tensor, fill: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """By fill(values, ...), with one value for each position. A tensor among the arguments is read there."""
    if not isinstance(a, SparseTensor):
        return NotImplemented
    distinct = coalesced(SparseTensor._holding(a._contents))

    def at_entries(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        target_shape(name, x.shape, a.shape)
        return sample(lifted(x, a.dim()), distinct._pattern)

    options = {key: at_entries(x) for key, x in kwargs.items()}
    values = fill(torch.empty_like(distinct._stored), *map(at_entries, args), **options)
    return overwrite(name, a, from_values(distinct._pattern, values))


def _register_distribution(name: str) -> None:
    implements(name)(lambda a, *args, **kwargs: _filled(name, a, getattr(Tensor, name), *args, **kwargs))


for _name in _DISTRIBUTIONS.split():
    _register_distribution(_name)


@implements("fill_")
def fill_(input: Tensor, value: Any) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    if isinstance(value, Tensor) or value != 0:
        raise NotImplementedError(
            f"fill_: there is no rule for changing every element of a sparse tensor to {value}; "
            "nn.init.constant_ fills the stored ones"
        )
    return assign("fill_", input, ..., 0)


def _register_initialiser(name: str, fill: Callable[..., Tensor]) -> None:
    @implements(f"nn.init.{name}")
    def initialise(tensor: SparseTensor, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return _filled(name, tensor, fill, *args, **kwargs)


for _name in ("uniform_", "normal_", "zeros_", "trunc_normal_"):
    _register_initialiser(_name, getattr(nn.init, _name))
_register_initialiser(
    "constant_", lambda values, val: values.copy_(val) if isinstance(val, Tensor) else values.fill_(val)
)


@implements("nn.init.kaiming_uniform_")
def kaiming_uniform_(tensor: SparseTensor, a: float, mode: str, nonlinearity: Any, generator: Any) -> Tensor:
    """The fans are those of the whole shape, as for the other initialisers."""
    if tensor.dim() < 2 or mode.lower() not in ("fan_in", "fan_out"):
        raise OperandError(
            f"kaiming_uniform_: needs at least 2 dimensions and the mode fan_in or fan_out, not "
            f"{tensor.dim()} and {mode}"
        )
    fan = tensor.size(1 if mode.lower() == "fan_in" else 0) * math.prod(tensor.shape[2:])
    bound = nn.init.calculate_gain(nonlinearity, a) * math.sqrt(3 / max(fan, 1))
    with torch.no_grad():
        return tensor.uniform_(-bound, bound, generator=generator)


@implements("eye")
def eye(n: int, m: int | None = None, *, out: SparseTensor, **_: Any) -> Tensor:
    """For nn.init.eye_. The other entries of `out` stay, as stored zeros."""
    if out.shape != (shape := (n, n if m is None else m)):
        raise OperandError(
            f"eye: a result of shape {shape} does not fit a tensor of shape {tuple(out.shape)}"
        )
    return torch.zeros_like(out).fill_diagonal_(1)
