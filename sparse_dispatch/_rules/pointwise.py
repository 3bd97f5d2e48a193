"""Pointwise functions. The result is sparse where the function keeps zeros, and dense otherwise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.elementwise import as_dense, on_intersection, on_union
from sparse_dispatch.lowering.torch_internals import is_readable, outside_every_mode

# f(a + b) = f(a) + f(b), so duplicates can stay.
LINEAR = "neg negative positive conj conj_physical resolve_conj resolve_neg real imag"

POINTWISE = """
    abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh
    bitwise_not ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 fix floor frac i0 isfinite isinf
    isnan isneginf isposinf isreal lgamma log log10 log1p log2 logical_not logit nan_to_num rad2deg reciprocal
    round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc

    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish relu relu6 selu silu
    softplus softshrink softsign tanhshrink threshold

    special_entr special_erf special_erfc special_erfinv special_exp2 special_expit special_expm1 special_i1
    special_log1p special_logit special_ndtr special_round special_sinc

    addcmul arctan2 atan2 bitwise_or bitwise_xor clamp clamp_max clamp_min clip eq float_power fmax fmin gcd
    ge greater greater_equal gt heaviside hypot isclose le lerp less less_equal logaddexp logical_or
    logical_xor lt maximum minimum ne nextafter not_equal pow complex

    __eq__ __ge__ __gt__ __invert__ __le__ __lt__ __ne__ __or__ __pow__ __rdiv__ __rfloordiv__ __rmod__
    __ror__ __rpow__ __rtruediv__ __rxor__ __xor__
"""

# An absent entry of the first operand gives zero whatever the second holds, as it does in a product.
ZERO_IF_FIRST_IS = """
    bitwise_left_shift bitwise_right_shift copysign floor_divide fmod ldexp remainder special_xlog1py xlogy
    __floordiv__ __lshift__ __mod__ __rshift__
"""
ZERO_IF_EITHER_IS = "bitwise_and lcm logical_and __and__ __rand__"

_OTHER_NAMES = {"threshold": ["_threshold"], "real": ["real.__get__"], "imag": ["imag.__get__"]}


def _dense_function(name: str) -> Callable[..., Tensor]:
    owners: tuple[Any, ...] = (Tensor,) if name.startswith("__") else (torch, F)
    if name.startswith("special_"):
        owners, name = (torch.special,), name.removeprefix("special_")
    name = {"log_sigmoid": "logsigmoid"}.get(name, name)
    function: Callable[..., Tensor] = next(getattr(x, name) for x in owners if hasattr(x, name))
    return function


def _by_position(function: Callable[..., Tensor], keywords: tuple[str, ...]) -> Callable[..., Tensor]:
    """Takes the values of the keywords after its other arguments."""

    def call(*operands: Any) -> Tensor:
        count = len(operands) - len(keywords)
        return function(*operands[:count], **dict(zip(keywords, operands[count:], strict=True)))

    return call if keywords else function


def _unless_divided_by_zero(error: RuntimeError) -> bool:
    """Raises any other error. An integer divisor may well store every entry."""
    if "ZeroDivisionError" not in str(error):
        raise error
    return False


@functools.lru_cache(maxsize=4096, typed=True)
def _gives_zero(function: Callable[..., Tensor], keywords: tuple[str, ...], *operands: Any) -> bool:
    """A dtype stands for a zero of that type."""
    with outside_every_mode():
        zeros = [torch.zeros(1, dtype=x, device="cpu") if isinstance(x, torch.dtype) else x for x in operands]
        try:
            return not _by_position(function, keywords)(*zeros).any()
        except RuntimeError as error:
            return _unless_divided_by_zero(error)


def _stand_in(x: Any) -> Any:
    if isinstance(x, torch.SymInt | torch.SymFloat):  # the graph is then for this number only
        return int(x) if isinstance(x, torch.SymInt) else float(x)
    return x.dtype if isinstance(x, Tensor) else x


def _gives_zero_with(call: Callable[..., Tensor], operands: Sequence[Any]) -> bool:
    """Where some operands are tensors of one number, such as a threshold."""
    try:
        result = call(*(x._stored.new_zeros(1) if isinstance(x, SparseTensor) else x for x in operands))
    except RuntimeError as error:
        return _unless_divided_by_zero(error)
    # At a bound of zero, the absent entries would have a share in its gradient.
    ties = (isinstance(x, Tensor) and not x.dim() and x.requires_grad and x == 0 for x in operands)
    return not (result.any() or (result.requires_grad and any(ties)))


def pointwise(name: str, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    operands, keywords = (*args, *kwargs.values()), tuple(kwargs)
    call, sparse = _by_position(function, keywords), [x for x in operands if isinstance(x, SparseTensor)]
    dense = [x for x in operands if isinstance(x, Tensor) and not isinstance(x, SparseTensor)]
    if not dense:
        keeps_zeros = _gives_zero(function, keywords, *map(_stand_in, operands))
    elif not sparse or any(x.dim() for x in dense):
        keeps_zeros = False
    elif all(map(is_readable, dense)):
        keeps_zeros = _gives_zero_with(call, operands)
    else:
        return NotImplemented
    if not keeps_zeros:
        return call(*map(as_dense, operands))
    if len(sparse) > 1 or dense:
        return on_union(name, call, operands, sparse)
    a = coalesced(sparse[0])
    return from_values(a._pattern, call(*(values_of(a) if x is sparse[0] else x for x in operands)))


def _zero_if_first_is(name: str, function: Callable[..., Tensor], input: Any, other: Any) -> Any:
    if isinstance(input, SparseTensor) and not isinstance(other, SparseTensor):
        return on_union(name, function, (input, other), [input])
    return pointwise(name, function, input, other)


def zero_if_either_is(
    name: str, function: Callable[..., Tensor], input: Any, other: Any, *, linear: bool = False
) -> Tensor:
    """function(input, other), which an absent entry on either side makes zero."""
    sparse = [x for x in (input, other) if isinstance(x, SparseTensor)]
    if len(sparse) == 2:
        return on_intersection(name, function, input, other)
    return on_union(name, function, (input, other), sparse, linear)


def _linear(name: str, function: Callable[..., Tensor], input: SparseTensor) -> Tensor:
    return from_values(input._pattern, function(values_of(input)))


_FAMILIES: dict[str, Callable[..., Tensor]] = {
    LINEAR: _linear,
    POINTWISE: pointwise,
    ZERO_IF_FIRST_IS: _zero_if_first_is,
    ZERO_IF_EITHER_IS: zero_if_either_is,
}

for _names, _rule in _FAMILIES.items():
    for _name in _names.split():
        implements(_name, *_OTHER_NAMES.get(_name, ()))(
            functools.partial(_rule, _name, _dense_function(_name))
        )
