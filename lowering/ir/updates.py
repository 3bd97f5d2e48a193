"""In-place updates of the rows of a table, as the kernels are told of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.expressions import Expression, Expressions
from sparse_dispatch.lowering.ir.operations import POINTWISE, ROW_MEAN
from sparse_dispatch.lowering.ir.program import ITSELF, Argument, Dialect, Program, text_of

# rule(g, *tables, *scalars) returns the new rows of each table. It is called on tensors by the reference and
# on Expressions by the code generators, so it may use only what those have.
Rule = Callable[..., tuple[Any, ...]]


# On a GPU, the id of a term that does not count. Leaving such terms out would make a size depend on the data.
SKIPPED = -(2**62)

Scalar = float | Tensor  # a tensor is 0-D and on the tables' GPU, and the kernel reads it


class Terms(NamedTuple):
    """Row ids[k] has the term weights[k] * x[sources[k]], and its terms add. Indices are int64.

    No `weights` stands for ones, and no `sources` for 0, 1, 2, ... With no `ids` either, x is dense.
    """

    ids: Tensor | None
    sources: Tensor | None
    weights: Tensor | None
    x: Tensor

    @property
    def nnz(self) -> int:
        return (self.x if self.ids is None else self.ids).size(0)


class Update(NamedTuple):
    """The first table is rows x width. A later one is alike, or has one number for each row and is 1-D."""

    terms: Terms
    tables: Sequence[Tensor]
    scalars: Sequence[Scalar]
    seed: int | None = None  # given, a half-precision first table is rounded stochastically
    skip: Tensor | None = None  # on a GPU, a number that cancels the update unless it is 0


# call(tensors, scalars, skip) repeats some dense updates on contiguous tensors like theirs. `tensors` has the
# gradient and the tables of one update after another, and `scalars` has those of each update.
PreparedUpdate = Callable[[Sequence[Tensor], Sequence[Sequence[Scalar]], Tensor | None], None]


_UPDATE = Dialect("update_rows", r"acc|[xs]\d+", (*POINTWISE, ROW_MEAN), {ITSELF: 1})


def row_mean(x: Any) -> Any:
    return x.apply(ROW_MEAN) if isinstance(x, Expression) else torch.mean(x, 1, keepdim=True)


@functools.cache
def program_of(rule: Rule, tables: int, scalars: int) -> Program:
    """`acc` is g, x0, x1, ... are the tables, and s0, s1, ... the scalars."""
    names = ["acc", *(f"x{i}" for i in range(tables)), *(f"s{i}" for i in range(scalars))]
    results = [(ITSELF, [x]) for x in rule(*map(Expressions().load, names))]
    return _UPDATE.parse(text_of(results, lambda x: x.load and x.load.source))


def needs_whole_rows(program: Program) -> bool:
    return any(step.operation == ROW_MEAN for step in program.steps.values())


def ignores_zeros(program: Program, zero_scalar: int) -> bool:
    """Whether finite tables stay as they are where the gradient is 0, given that this scalar is 0."""
    same: dict[Argument, Argument] = {"acc": 0.0, f"s{zero_scalar}": 0.0}
    for name, (operation, arguments) in program.steps.items():
        values = [same.get(a, a) for a in arguments]
        if operation in ("div", "sqrt"):  # which may give what is not finite
            return False
        if operation == "mul" and 0 in values:
            same[name] = 0.0
        elif operation in ("add", "sub") and values[1] == 0:
            same[name] = values[0]
    return all(same.get(result) == f"x{i}" for i, result in enumerate(program.terms))
