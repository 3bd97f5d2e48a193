"""Pointwise functions of one tensor. The result is sparse where f(0) = 0, and dense otherwise."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._autograd import from_values, values_of
from sparse_dispatch._entries import coalesced, to_dense
from sparse_dispatch._registry import implements
from sparse_dispatch._tensor import SparseTensor

# f(a + b) = f(a) + f(b), so duplicates can stay.
LINEAR = "neg negative positive conj conj_physical resolve_conj resolve_neg deg2rad rad2deg real imag"

ZERO_PRESERVING = """
    abs absolute angle arcsin arcsinh arctan arctanh asin asinh atan atanh ceil celu elu erf erfinv expm1 fix
    floor frac gelu hardshrink hardswish isinf isnan isneginf isposinf leaky_relu log1p mish nan_to_num relu
    relu6 round selu sgn sign signbit silu sin sinh softshrink sqrt square tan tanh trunc
    special_erf special_erfinv special_expm1 special_log1p special_round
"""

DENSE_BY_NATURE = """
    acos acosh arccos arccosh cos cosh erfc exp exp2 hardsigmoid isfinite log log10 log2 logical_not
    log_sigmoid reciprocal rsqrt sigmoid sinc softplus
"""


def _within(min: float | None = None, max: float | None = None) -> bool:
    return (min is None or min <= 0) and (max is None or max >= 0)


# Whether f(0) = 0, from the other arguments.
ZERO_PRESERVING_IF: dict[str, Callable[..., bool]] = {
    "pow": lambda exponent: exponent > 0,
    "clamp": _within,
    "clip": _within,
    "clamp_min": lambda min: min <= 0,
    "clamp_max": lambda max: max >= 0,
    "hardtanh": lambda min_val=-1.0, max_val=1.0: _within(min_val, max_val),
    "threshold": lambda threshold, value: threshold < 0 or value == 0,
    "eq": lambda other: other != 0,
    "ne": lambda other: other == 0,
    "lt": lambda other: other <= 0,
    "le": lambda other: other < 0,
    "gt": lambda other: other >= 0,
    "ge": lambda other: other > 0,
}

_OTHER_NAMES = {
    "threshold": ["_threshold"],
    "real": ["real.__get__"],
    "imag": ["imag.__get__"],
    **{name: [f"__{name}__"] for name in ("pow", "eq", "ne", "lt", "le", "gt", "ge")},
}


def _dense_function(name: str) -> Callable[..., Tensor]:
    name = {"log_sigmoid": "logsigmoid"}.get(name, name.removeprefix("special_"))
    function: Callable[..., Tensor] = getattr(torch, name, None) or getattr(F, name)
    return function


def _register(name: str, preserves_zero: Callable[..., bool], linear: bool = False) -> None:
    function = _dense_function(name)

    @implements(name, *_OTHER_NAMES.get(name, ()))
    def rule(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor) or any(
            isinstance(x, Tensor) for x in (*args, *kwargs.values())
        ):
            return NotImplemented
        if not preserves_zero(*args, **kwargs):
            return function(to_dense(input), *args, **kwargs)
        a = input if linear else coalesced(input)
        return from_values(a._pattern, function(values_of(a), *args, **kwargs))


for _name in LINEAR.split():
    _register(_name, lambda: True, linear=True)
for _name in ZERO_PRESERVING.split():
    _register(_name, lambda *args, **kwargs: True)
for _name in DENSE_BY_NATURE.split():
    _register(_name, lambda *args, **kwargs: False)
for _name, _condition in ZERO_PRESERVING_IF.items():
    _register(_name, _condition)
