"""Numbers, conditions and messages as C++."""

import functools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import sympy
import torch

from sparse_dispatch.lowering.dtypes import name_of

_INFIX = {
    "Add": "+",
    "Mul": "*",
    "And": "&&",
    "Or": "||",
    "BitwiseFn_bitwise_and": "&",
    "BitwiseFn_bitwise_or": "|",
}
_CALLS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floor_div"),
    **dict.fromkeys(("Mod", "PythonMod"), "floor_mod"),
    "ToFloat": "double",
    "TruncToInt": "int64_t",
    "Max": "std::max<int64_t>",
    "Min": "std::min<int64_t>",
}
SYMBOL = re.compile(r"\bu\d+\b")


class Unrecordable(Exception):
    """An operator's Python did something that has no counterpart in a package."""


def expression(x: Any) -> str:
    x = x.node.expr if isinstance(x, torch.SymInt | torch.SymBool) else sympy.sympify(x)
    kind = type(x).__name__
    if x is sympy.true or x is sympy.false:
        return str(x).lower()
    if x.is_Symbol:
        return str(x)
    if x.is_Integer:
        return "INT64_MIN" if x == -(2**63) else f"{x}L"
    if x.is_Float:
        return real(float(x))
    if kind == "Piecewise":
        cases = "".join(f"{expression(test)} ? {expression(value)} : " for value, test in x.args)
        return f"({cases}0L)"
    if x.is_Relational and any(n.is_Integer and abs(n) > 2**62 for n in x.args):  # it asks about an overflow
        return f"({_as_double(x.lhs)} {x.rel_op} {_as_double(x.rhs)})"
    parts = list(map(expression, x.args))
    if kind in _INFIX or x.is_Relational:
        return f"({f' {_INFIX.get(kind) or x.rel_op} '.join(parts)})"
    if kind in _CALLS and len(parts) == 1:
        return f"{_CALLS[kind]}({parts[0]})"
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return f"(double({parts[0]}) / {parts[1]})"
    if kind in _CALLS:
        return functools.reduce(lambda a, b: f"{_CALLS[kind]}({a}, {b})", parts)
    if kind in ("Pow", "PowByNatural") and x.args[0] == 2:
        return f"(1L << {parts[1]})"
    if kind in ("Pow", "PowByNatural") and x.args[1].is_Integer and x.args[1] > 0:
        return f"({' * '.join(parts[:1] * int(x.args[1]))})"
    if kind == "Not":
        return f"!{parts[0]}"
    raise Unrecordable(f"it computes {x} from sizes")


def _as_double(x: Any) -> str:
    return f"{x}.0" if x.is_Integer else SYMBOL.sub(r"double(\g<0>)", expression(x))


def numbers(values: Iterable[Any]) -> str:
    return f"{{{', '.join(map(expression, values))}}}"


def real(x: float) -> str:
    return x.hex() if math.isfinite(x) else x.hex().replace("inf", "HUGE_VAL").replace("nan", "double(NAN)")


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def dtype_code(dtype: torch.dtype) -> str:
    return f"aoti_torch_dtype_{name_of(dtype)}()"


def failure(message: str) -> str:
    """The symbols that it mentions are replaced by their values."""
    return f"fail({string(SYMBOL.sub('{}', message))}, {{{', '.join(SYMBOL.findall(message))}}});"
