"""One run of an operator's Python, as lines of C++ and the branches that it took."""

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._export.native.expressions import (
    SYMBOL,
    Unrecordable,
    dtype_code,
    expression,
    failure,
    numbers,
)
from sparse_dispatch._export.native.torch_internals import Symbols
from sparse_dispatch.lowering.torch_internals import storage_of

_USUAL_SIZE = 1024  # stands in for the example's, where only the data decides it


class Branch(NamedTuple):
    condition: str
    is_taken: bool


class Path:
    """It takes the given `decisions`, and after them the first branch of each `if`."""

    def __init__(self, decisions: Sequence[bool]) -> None:
        self.events: list[str | Branch] = []
        self.kernels: dict[str, str] = {}  # the source of each, by the name of its function
        self.statuses: list[torch.SymInt] = []  # what those returned
        self.derivation: str | None = None  # the one that is open
        self.symbols = Symbols(self._branch, self._require)
        self._decisions = itertools.chain(decisions, itertools.repeat(True))
        self._names = itertools.count()
        self._examples: dict[str, int] = {}  # of the symbols that the C++ has defined
        self._wholes: dict[int, tuple[str, Tensor]] = {}  # by storage

    def _defined(self, text: str) -> str:
        if not self._examples.keys() >= set(SYMBOL.findall(text.partition('"')[0])):
            raise Unrecordable(f"torch cannot tell a size in {text}")
        return text

    def _branch(self, condition: Any) -> bool:
        self.events.append(Branch(self._defined(expression(condition)), is_taken := next(self._decisions)))
        return is_taken

    def _require(self, condition: Any) -> None:
        if not all(str(symbol) in self._examples for symbol in condition.free_symbols):
            return  # an ATen operator states it of the result that it is about to give
        self.write(
            f"if (!{expression(condition)}) {failure(f'the sizes of the inputs do not fit: {condition}')}"
        )

    def write(self, line: str) -> None:
        self.events.append(self._defined(line))

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def _once(self, call: str) -> str:
        return f"{self.derivation}([&] {{ return {call}; }})" if self.derivation else call

    def value(self, call: str) -> str:
        """The name of its result."""
        self.write(f"const auto {(name := self.name('x'))} = {self._once(call)};")
        return name

    def symbol(self, least: int | None = None, example: int | None = None) -> Any:
        """The caller defines it."""
        number = self.symbols.new(least)
        self._examples[str(number)] = _USUAL_SIZE if example is None else example
        return number

    def number(self, call: str, least: int | None = None, example: int | None = None) -> Any:
        number = self.symbol(least, example)
        self.write(f"const int64_t {number} = {self._once(f'int64_t({call})')};")
        return number

    def in_example(self, x: Any) -> Any:
        if not isinstance(x, torch.SymInt):
            return x
        return int(x.node.expr.subs({s: self._examples[str(s)] for s in x.node.expr.free_symbols}))

    def bind_sizes(self, x: Tensor, name: str) -> None:
        """Those that only the data decides."""
        for dim, size in enumerate(x.shape):
            if SYMBOL.fullmatch(symbol := str(size)) and symbol not in self._examples:
                self._examples[symbol] = _USUAL_SIZE
                self.write(f"const int64_t {symbol} = {self._once(f'size({name}, {dim})')};")

    def bind(self, x: Tensor, call: str) -> Tensor:
        """From now on the fake `x` stands for the result of this call."""
        self._wholes[storage_of(x)] = self.value(call), x
        return x

    def knows(self, x: Tensor) -> bool:
        return storage_of(x) in self._wholes

    def whole(self, x: Tensor) -> tuple[str, Tensor]:
        """That of which it is a view."""
        if not self.knows(x):
            raise Unrecordable("it reads a tensor that is not among its arguments")
        return self._wholes[storage_of(x)]

    def address(self, x: Tensor) -> str:
        return f"(address({self.whole(x)[0]}) + {expression(x.storage_offset() * x.itemsize)})"

    def view(self, x: Tensor) -> str:
        return f"View{{{self.address(x)}, {layout(x)}}}"


def layout(x: Tensor) -> str:
    return f"{dtype_code(x.dtype)}, {numbers(x.shape)}, {numbers(x.stride())}"


current = ContextVar[Path]("path")
