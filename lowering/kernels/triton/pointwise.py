"""The steps of any program as Triton code, and an epilogue as a Triton function."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.program import Argument, Program, Step
from sparse_dispatch.lowering.kernels.triton.launch import vector_of


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    # Kahan's formula cancels the rounding error of exp. libdevice has this, but the interpreter does not.
    u = tl.exp(x)
    near_zero = (tl.abs(x) < 0.5) & (u != 1)
    corrected = (u - 1) * x / tl.log(tl.where(near_zero, u, 2.0))
    return tl.where(u == 1, x, tl.where(near_zero, corrected, u - 1))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    e = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, e, -e) / (e + 2)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * tl.where((tl.abs(x) < 0.5) & (u != 1), x / (u - 1), 1.0))


_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_EXPRESSIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"({{0}} {symbol} {{1}}).to(acc.dtype)" for name, symbol in _COMPARISONS.items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "erf", "sqrt", "sin", "cos")},
    **{f"to_{name}": f"{{0}}.to(tl.{name}).to(acc.dtype)" for name in ("float32", "float16", "bfloat16")},
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "neg": "-{0}",
    "relu": "tl.where({0} < 0, 0.0, {0})",
    "where": "tl.where({0} != 0, {1}, {2})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    **{name: f"{name}({{0}})" for name in ("expm1", "log1p", "tanh")},
    "row_mean": "tl.sum(tl.where(mask, {0}, 0.0), 1, keep_dims=True) / width",  # in updates only
}


def _value_source(argument: Argument) -> str:
    return argument if isinstance(argument, str) else f"tl.full(acc.shape, float('{argument}'), acc.dtype)"


def step_source(step: Step, value: Callable[[Argument], str] = _value_source, acc: str = "acc.dtype") -> str:
    return _EXPRESSIONS[step.operation].replace("acc.dtype", acc).format(*map(value, step.arguments))


def steps_source(program: Program) -> list[str]:
    return [f"{name} = {step_source(step)}" for name, step in program.steps.items()]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def jit_from_source(name: str, parameters: str, body: list[str], **helpers: Any) -> Any:
    source = "\n    ".join([f"def {name}({parameters}):", *body]) + "\n"
    filename = f"<{name} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton compiles a function from its source, which it reads through linecache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    functions = {"expm1": expm1, "log1p": log1p, "tanh": tanh}
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **functions, **helpers}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


def jit_from_body(body: list[str], **helpers: Any) -> Any:
    """An EPILOGUE for a kernel. Triton tells the functions that it is handed apart by their names."""
    name = f"epilogue_{hashlib.sha256(repr(body).encode()).hexdigest()[:16]}"
    return jit_from_source(name, "acc, row, column, mask, width, operands, strides, outputs", body, **helpers)


def vectors_in(matrices: Sequence[Tensor]) -> tuple[int, ...]:
    """For each, the elements that one load may take; 0 if it has one number for each row."""
    return tuple(vector_of(x.stride(0)) if x.dim() == 2 and x.stride(1) != 0 else 0 for x in matrices)


def address_in(matrices: str, i: int, vector: int) -> str:
    if not vector:
        return f"{matrices}[{i}] + row * strides[{i}] + column * 0"
    return f"{matrices}[{i}] + row * (strides[{i}] // {vector} * {vector}) + column"


@functools.cache
def epilogue_function(epilogue: Program, vectors: tuple[int, ...]) -> Any:
    body = [
        f"x{i} = tl.load({address_in('operands', i, vector)}, mask, other=0).to(acc.dtype)"
        for i, vector in enumerate(vectors)
    ]
    body += steps_source(epilogue)
    for i, result in enumerate(map(_value_source, epilogue.terms)):
        body.append(
            f"tl.store(outputs[{i}] + row * width + column, {result}.to(outputs[{i}].dtype.element_ty), mask)"
        )
    return jit_from_body(body)


@functools.cache
def activation_function(activation: Program) -> Any:
    name = f"activation_{hashlib.sha256(str(activation).encode()).hexdigest()[:16]}"
    result = _value_source(activation.terms[0])
    return jit_from_source(name, "acc", [*steps_source(activation), f"return {result}"])
