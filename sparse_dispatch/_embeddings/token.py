"""How the gradients of tables get out of a compiled backward.

Note [Gradient tokens]
A compiled backward graph can return only dense tensors of shapes that its inputs have. So the graph gives its
tables no gradient, and gets a token: a scalar made from all of them by an autograd Function. The backward of
each batch of lookups deposits its terms under the token's number, and gives the token a gradient of 1. The
Function's own backward then collects as many deposits as that gradient counts, and returns them as the
tables' gradients.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.table_gradient import Pending, tensor_of
from sparse_dispatch._embeddings.batch_terms import Deposit, own_terms_of_batch
from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.kernels.spans import Span
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import Function, current_backward_pass


class Site(NamedTuple):
    token: Tensor
    number: int  # keeps the compiler from merging equal deposits
    slots: Sequence[int]  # for each lookup, the place of its table among those of the token, or -1


class _Deposits:
    def __init__(self, rows: list[int]) -> None:
        self.rows = rows
        self.by_pass: dict[
            int, list[Deposit]
        ] = {}  # a pass that is not after the tables leaves its own behind


_numbers = itertools.count()
_open: weakref.WeakValueDictionary[int, _Deposits] = weakref.WeakValueDictionary()


def _deposit(token: Tensor, site: int, *batch: Any) -> Tensor:
    if (deposits := _open.get(int(token))) is not None:
        deposits.by_pass.setdefault(current_backward_pass(), []).append(
            own_terms_of_batch(deposits.rows, *batch)
        )
    return new_token(1)


deposit = define(
    "deposit_gradients(Tensor token, int site, str plan, int[] slots, SymInt[] places, Tensor?[] grads, "
    "Tensor[] kept) -> Tensor",
    _deposit,
    lambda token, *_: torch.empty_like(token),
    needs_host=True,
)


def new_token(number: int = 0) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _gradient(rows: int, dtype: torch.dtype, device: torch.device, parts: list[Any]) -> Tensor | None:
    if not parts:
        return None
    if type(parts[0]) is Span and (len(parts) == 1 or all(type(part) is Span for part in parts)):
        return tensor_of(Pending.of_spans(rows, dtype, device, parts))
    return tensor_of(
        Pending(rows, dtype, tuple(part.terms() if type(part) is Span else part for part in parts))
    )


class _Token(Function):
    @staticmethod
    def forward(ctx: Any, *tables: Tensor) -> Tensor:
        number = next(_numbers)
        ctx.deposits = _open[number] = _Deposits([table.size(0) for table in tables])
        ctx.dtypes, ctx.devices = [table.dtype for table in tables], [table.device for table in tables]
        ctx.set_materialize_grads(False)
        return new_token(number)

    @staticmethod
    def backward(ctx: Any, count: Tensor | None) -> tuple[Tensor | None, ...]:
        deposits = ctx.deposits.by_pass.pop(current_backward_pass(), [])
        if len(deposits) != (0 if count is None else int(count)):
            raise RuntimeError(
                f"embedding: {len(deposits)} gradients left the compiled graph, instead of {count}"
            )
        parts: list[list[Any]] = [[] for _ in ctx.dtypes]
        for slot, part in itertools.chain.from_iterable(deposits):
            parts[slot].append(part)
        return tuple(map(_gradient, ctx.deposits.rows, ctx.dtypes, ctx.devices, parts))


def token_for(tables: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled():
        return _Token.apply(*tables)  # type: ignore[no-any-return]
    with torch.enable_grad():  # the graph may turn it on by itself
        return token_for(tables)


@cost_of(deposit)
def _deposit_cost(
    result: Any, token: Any, site: int, plan: str, slots: Any, places: Any, *terms: Any
) -> Cost:
    return Cost(0, size_of(terms), size_of(terms))
