"""A call of an operator as one C++ function, which holds every path through its Python."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from sparse_dispatch._export.native import modes
from sparse_dispatch._export.native.expressions import Unrecordable, expression, failure, numbers
from sparse_dispatch._export.native.path import Branch, Path, current
from sparse_dispatch._export.native.substitutes import KernelRefused
from sparse_dispatch.lowering.errors import OperandError, PatternError
from sparse_dispatch.lowering.torch_internals import flatten, leaves, unflatten

_MOST_PATHS = 2000
_THROWN = (OperandError, PatternError, IndexError, MemoryError, KernelRefused)


class Operand:
    """A tensor argument. Its sizes and strides are expressions of the caller's symbols."""

    def __init__(self, dtype: torch.dtype, sizes: Sequence[Any], strides: Sequence[Any]) -> None:
        self.dtype, self.sizes, self.strides = dtype, sizes, strides


class Function(NamedTuple):
    """Its arguments are the operands' handles, the values of `symbols`, and where to put each result."""

    name: str
    declaration: str
    body: str
    symbols: list[sympy.Symbol]
    kernels: dict[str, str]


def symbols_in(arguments: Any) -> list[sympy.Symbol]:
    parts = [[*x.sizes, *x.strides] if isinstance(x, Operand) else [x] for x in leaves(arguments)]
    expressions = [x for x in itertools.chain(*parts) if isinstance(x, sympy.Expr)]
    return list(dict.fromkeys(s for x in expressions for s in sorted(x.free_symbols, key=str)))


class _Explorer:
    def __init__(self, run: Callable[..., Any], arguments: Any, examples: Mapping[Any, Any]) -> None:
        self.run, self.arguments, self.examples = run, arguments, examples
        self.symbols = symbols_in(arguments)
        self.kernels: dict[str, str] = {}
        self._paths = itertools.count()

    def _fake_arguments(self, path: Path) -> Any:
        given = {s: path.number(f"s{n}", 0, self.examples[s]).node.expr for n, s in enumerate(self.symbols)}
        handles = itertools.count()

        def fake(x: Any) -> Any:
            if isinstance(x, Operand):
                tensor = torch.empty_strided([*map(fake, x.sizes)], [*map(fake, x.strides)], dtype=x.dtype)
                return path.bind(tensor, f"borrowed(in{next(handles)})")
            if isinstance(x, sympy.Expr):
                return int(x) if x.is_number else path.symbols.create_symintnode(x.xreplace(given), hint=None)
            return x

        flat, structure = flatten(self.arguments)
        return unflatten(list(map(fake, flat)), structure)

    def _take(self, decisions: Sequence[bool]) -> list[str | Branch]:
        if next(self._paths) > _MOST_PATHS:
            raise Unrecordable("it branches on too many dynamic sizes")
        token = current.set(path := Path(decisions))
        try:
            with path.symbols.faking():
                args, kwargs = self._fake_arguments(path)
                with modes.recording():
                    results = [x for x in leaves(self.run(*args, **kwargs)) if isinstance(x, Tensor)]
                    results = [x if x.dtype == path.whole(x)[1].dtype else x.clone() for x in results]
                for n, x in enumerate(results):
                    place = f"{numbers(x.shape)}, {numbers(x.stride())}, {expression(x.storage_offset())}"
                    path.write(f"*out{n} = result({path.whole(x)[0]}, {place});")
            path.write("return 0;")
        except _THROWN as error:
            path.write(failure(str(error)))
        finally:
            current.reset(token)
        self.kernels |= path.kernels
        return path.events

    def lines_after(self, decisions: list[bool]) -> list[str]:
        """Every path ends by returning or throwing, so an `if` needs no `else`."""
        events = self._take(decisions)
        branches = [n for n, event in enumerate(events) if isinstance(event, Branch)]
        lines: list[str] = []
        for n in reversed(range(branches[len(decisions) - 1] + 1 if decisions else 0, len(events))):
            if isinstance(event := events[n], str):
                lines.insert(0, event)
                continue
            earlier = decisions + [True] * (branches.index(n) - len(decisions))
            if (other := self.lines_after([*earlier, False])) != lines:
                lines = [f"if ({event.condition}) {{", *lines, "}", *other]
        return lines


def record(
    name: str, run: Callable[..., Any], arguments: Any, results: int, examples: Mapping[Any, Any]
) -> Function:
    """`arguments` are (args, kwargs), with Operands and SymPy expressions. `examples` has their symbols."""
    explorer = _Explorer(run, arguments, examples)
    body = "\n".join(explorer.lines_after([]))
    operands = sum(isinstance(x, Operand) for x in leaves(arguments))
    parameters = [f"AtenTensorHandle in{n}" for n in range(operands)]
    parameters += [f"int64_t s{n}" for n in range(len(explorer.symbols))]
    parameters += [f"AtenTensorHandle* out{n}" for n in range(results)]
    # Inductor calls a function with this prefix by the name that it is given.
    function = f"aoti_torch_sd_{name}_{hashlib.sha256(repr((parameters, body)).encode()).hexdigest()[:16]}"
    declaration = f'extern "C" int32_t {function}({", ".join(parameters)})'
    return Function(function, declaration, body, explorer.symbols, explorer.kernels)
