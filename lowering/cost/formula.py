"""What an operator costs.

Note [Cost formulas]
A formula stands next to its operator, and takes the operator's result and then its arguments. It does plain
arithmetic on sizes and on `itemsize`, so it gives integers for tensors and sympy expressions for Specs of
symbols, and nothing imports sympy to state one. Bytes are those that the algorithm moves if nothing is cached
but the row in hand. Checking indices and grouping them are left out, as they are done once for a pattern.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.program import Step
from sparse_dispatch.lowering.torch_internals import is_readable, leaves

F = TypeVar("F", bound=Callable[..., Any])

# Passes of a radix sort: one to count, and two to move keys of up to 22 bits.
SORT_PASSES = 3


class Cost(NamedTuple):
    flops: Any = 0
    bytes_read: Any = 0
    bytes_written: Any = 0
    parameter_bytes: Any = 0
    bytes_sent: Any = 0
    # The rest only predicts time.
    lookups: Any = 0  # accesses through an index
    gathered: Any = 0  # the part of the bytes read that they fetch
    footprint: Any = 0  # the bytes that they fetch from
    tables: Any = 0  # that the host must describe to the kernel


QUANTITIES = Cost._fields[:5]


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True, eq=False)
class Spec:
    """Stands for a tensor. Its sizes may be symbols."""

    shape: Sequence[Any]
    itemsize: Any
    is_parameter: bool = False
    is_native: bool = False  # a sparse tensor in a stock operator; then the shape is that of its values
    real: Tensor | None = None
    symbol_for: Callable[..., Any] | None = None  # takes a count from `real`, and names it


def size_of(*tensors: Any) -> Any:
    """In bytes. What is not a tensor has none."""
    return sum(math.prod(x.shape) * x.itemsize for x in leaves(tensors) if isinstance(x, Tensor | Spec))


def parameter_size(*tensors: Any) -> Any:
    held = [x for x in leaves(tensors) if isinstance(x, torch.nn.Parameter) or _is_parameter_spec(x)]
    return size_of(*{id(x): x for x in held}.values())


def _is_parameter_spec(x: object) -> bool:
    return isinstance(x, Spec) and x.is_parameter


def counted(name: str, count: Callable[..., Any], *operands: Any) -> Any:
    """count(*operands), which no shape shows. For Specs it is a symbol."""
    specs = [x for x in operands if isinstance(x, Spec)]
    if not specs:
        return count(*operands)
    if specs[0].symbol_for is None:
        import sympy

        return sympy.Symbol(name)
    return specs[0].symbol_for(name, count, operands)


def expected_distinct(draws: int, positions: int) -> int:
    """If each draw is as likely to hit any position."""
    if positions < 2:
        return min(draws, positions)
    return round(-positions * math.expm1(draws * math.log1p(-1 / positions)))


def count_distinct(table: Tensor, *coordinates: Tensor) -> Any:
    draws, sizes = coordinates[0].size(0), table.shape[: len(coordinates)]
    if not is_readable(coordinates[0]):
        is_static = all(isinstance(n, int) for n in (draws, *sizes))
        return expected_distinct(draws, math.prod(sizes)) if is_static else draws
    flat = sum(ids.long() * math.prod(sizes[dim + 1 :]) for dim, ids in enumerate(coordinates))
    return len(torch.unique(flat))


def count_arithmetic(steps: Iterable[Step]) -> int:
    """Each operation counts as one, be it an addition or an exponential. Casts count as none."""
    return sum(not step.operation.startswith("to_") for step in steps)


def streaming(result: Any, *arguments: Any) -> Cost:
    """Of an operator that reads its arguments once, writes its result, and computes no floats."""
    return Cost(0, size_of(arguments), size_of(result))


def sorting(keys: Any, key_bytes: Any = 8) -> Cost:
    moved = (SORT_PASSES - 1) * keys * key_bytes
    return Cost(0, moved + keys * key_bytes, moved, lookups=SORT_PASSES * keys)


FORMULAS: dict[Any, Callable[..., Cost]] = {}


def cost_of(*operators: Any) -> Callable[[F], F]:
    """Registers their formula; see Note [Cost formulas]."""

    def register(formula: F) -> F:
        @functools.wraps(formula)
        def with_parameters(result: Any, *arguments: Any) -> Cost:
            cost: Cost = formula(result, *arguments)
            return cost._replace(parameter_bytes=parameter_size(arguments))

        FORMULAS.update(dict.fromkeys(operators, with_parameters))
        return formula

    return register
