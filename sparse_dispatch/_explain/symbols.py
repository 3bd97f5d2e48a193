"""Names for sizes.

Note [Equal sizes share a symbol]
Graphs are traced as the backend traces them, with most sizes fixed. So a size is known by its value: it gets
the symbol of the first input that has it, or else the expression by which an operator made it from its own
inputs. At the traced sizes every expression is exact.
"""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._explain.holdings import plain_parts
from sparse_dispatch.lowering.cost.formula import Spec
from sparse_dispatch.lowering.dtypes import name_of
from sparse_dispatch.lowering.torch_internals import without_torch_function

_DIMENSIONS = {1: ("length",), 2: ("rows", "columns")}


def identifier(path: str) -> str:
    return re.sub(r"\W+", "_", path.removesuffix(".weight")).strip("_")


class Symbols:
    def __init__(self) -> None:
        self.values: dict[Any, int] = {}
        self._by_value: dict[int, Any] = {}

    def new(self, name: str, value: int) -> Any:
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        symbol = next(s for s in map(sympy.Symbol, names) if s not in self.values)
        self.values[symbol] = value
        return symbol

    def of(self, size: Any) -> Any:
        return self._by_value.get(size, size)

    def evaluate(self, expression: Any) -> int:
        if isinstance(expression, sympy.Basic):
            expression = expression.xreplace(
                {s: sympy.Integer(self.values[s]) for s in expression.free_symbols}
            )
        return int(expression)

    def _name(self, name: str, size: int) -> None:
        if size > 1 and size not in self._by_value:
            self._by_value[size] = self.new(name, size)

    def _derive(self, size: int, expression: Any) -> None:
        if size > 1:
            self._by_value.setdefault(size, expression)

    def name_input(self, path: str, x: Tensor) -> None:
        name = identifier(path) or "input"
        with without_torch_function():
            shape, is_float = x.shape, x.is_floating_point()
        for dim, size in enumerate(shape):
            if is_float or size != 2:  # a list of pairs stays one
                self._name(f"{name}_{_DIMENSIONS[len(shape)][dim] if len(shape) < 3 else f'dim{dim}'}", size)
        if is_sparse(x):
            values, *indices = plain_parts(x)
            nnz = x._nnz()
            self._name(f"{name}_nnz", nnz)
            for size in (values.numel(), values.size(0)):
                if nnz and size % nnz == 0:
                    self._derive(size, self.of(nnz) * (size // nnz))
            for ids in indices:
                if (lines := ids.size(-1) - 1) in self._by_value:
                    self._derive(lines + 1, self.of(lines) + 1)

    def _candidates(self, inputs: Sequence[Tensor], dim: int) -> Any:
        """Sizes that an operator might make of these, each with its expression."""
        for x in inputs:
            for start, end in itertools.combinations(range(x.dim() + 1), 2):
                yield math.prod(x.shape[start:end]), math.prod(map(self.of, x.shape[start:end]))
        lengths = [x.size(dim) for x in inputs if x.dim() > dim]
        yield sum(lengths), sum(map(self.of, lengths))
        for size in [size for x in inputs for size in x.shape] if inputs else list(self._by_value):
            yield from ((size + step, self.of(size) + step) for step in (1, -1))

    def follow(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], counts: str | None) -> None:
        """Finds the sizes of an operator's outputs. `counts` names those that depend on the data."""
        for y in outputs:
            for dim, size in enumerate(y.shape):
                if size < 2 or size in self._by_value:
                    continue
                if counts:
                    self._name(counts, size)
                    self._derive(size + 1, self.of(size) + 1)
                elif found := [
                    e for n, e in self._candidates(inputs, dim) if n == size and type(e) is not int
                ]:
                    self._derive(size, found[0])
            unknown = [dim for dim, size in enumerate(y.shape) if size > 1 and size not in self._by_value]
            if unknown and inputs and inputs[0].numel() == y.numel() > 0:  # a dimension was split
                others = [self.of(size) for dim, size in enumerate(y.shape) if dim != unknown[-1]]
                whole = sympy.sympify(math.prod(map(self.of, inputs[0].shape)))
                if (part := whole / math.prod(others)).free_symbols:
                    self._derive(y.size(unknown[-1]), part)

    def itemsize(self, dtype: torch.dtype) -> Any:
        if dtype.itemsize == 1:
            return 1
        symbol = sympy.Symbol(f"{name_of(dtype)}_bytes")
        self.values[symbol] = dtype.itemsize
        return symbol

    def _counted(self, name: str, count: Callable[..., int], operands: Sequence[Any]) -> Any:
        def real(x: Any) -> Any:
            return x.real if isinstance(x, Spec) else self.evaluate(x) if isinstance(x, sympy.Basic) else x

        return self.new(name, count(*map(real, operands)))

    def spec(self, x: Tensor, is_parameter: bool = False) -> Spec:
        shape = plain_parts(x)[0].shape
        return Spec(
            tuple(map(self.of, shape)), self.itemsize(x.dtype), is_parameter, is_sparse(x), x, self._counted
        )
