"""How the gradients of tables get out of a compiled backward.

Note [Gradient tokens]
A compiled backward graph can return only dense tensors of shapes that its inputs have. So the graph gives its
tables no gradient, and gets a token: a scalar made from all of them by an autograd Function. The backward of
each batch of lookups deposits its terms under the token's number, and gives the token a gradient of 1. The
Function's own backward then collects as many deposits as that gradient counts, and returns them as the
tables' gradients.

Note [Stored gradients]
Autograd takes longer to store a gradient of our class than a small table takes to train, as it detaches it
through Python. So with many tables the token's backward sets `.grad` itself, wherever autograd would do no
more than that. The gradient remembers the pass, so that what else that pass brings adds up as it would have.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.table_gradient import Pending, UnreadGradients, tensor_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.batch_terms import Deposit, own_terms_of_batch
from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.kernels.spans import Span
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import (
    Function,
    current_backward_pass,
    functorch_is_active,
    pass_fills_every_leaf,
    store_first_gradients,
)

_HOST = torch.device("cpu")
MANY_TABLES = 8  # see Note [Stored gradients]


class Site(NamedTuple):
    token: Tensor
    number: int  # keeps the compiler from merging equal deposits
    slots: Sequence[int]  # for each lookup, the place of its table among those of the token, or -1


class _Deposits(dict[int, list[Deposit]]):
    """By the number of the backward pass. One that is not after the tables leaves its own behind."""


_numbers = itertools.count()
_open: dict[int, weakref.ref[_Deposits]] = {}


def _deposit(token: Tensor, site: int, *batch: Any) -> Tensor:
    if (reference := _open.get(int(token))) and (deposits := reference()) is not None:
        deposits.setdefault(current_backward_pass(), []).append(own_terms_of_batch(*batch))
    return new_token(1)


deposit = define(
    "deposit_gradients(Tensor token, int site, str plan, int[] slots, SymInt[] places, Tensor?[] grads, "
    "Tensor[] kept) -> Tensor",
    _deposit,
    lambda token, *_: torch.empty_like(token),
    needs_host=True,
)


def new_token(number: int = 0) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64, device=_HOST)


def _gradient(table: Tensor, parts: list[Any], this_pass: int) -> SparseTensor:
    if all(type(part) is Span for part in parts):
        gradient = tensor_of(Pending.of_spans(table, parts))
    else:
        terms = tuple(part.terms() if type(part) is Span else part for part in parts)
        gradient = tensor_of(Pending(table.size(0), table.dtype, terms))
    gradient._contents.stored_in = this_pass
    return gradient


def _gradients(tables: Sequence[Tensor], deposits: list[Deposit], this_pass: int) -> dict[int, SparseTensor]:
    """By their slots."""
    if len(deposits) == 1:
        ((slots, spans, others),) = deposits
        if spans and not others and len(set(slots)) == len(slots):
            gradients = UnreadGradients(spans, this_pass).tensors(list(map(tables.__getitem__, slots)))
            return dict(zip(slots, gradients, strict=True))
    parts: dict[int, list[Any]] = defaultdict(list)
    for slots, spans, others in deposits:
        for slot, part in (*others, *zip(slots, itertools.chain.from_iterable(spans or ()), strict=True)):
            parts[slot].append(part)
    return {slot: _gradient(tables[slot], own, this_pass) for slot, own in parts.items()}


class _Token(Function):
    @staticmethod
    def forward(ctx: Any, *tables: Tensor) -> Tensor:
        number = next(_numbers)
        ctx.deposits = deposits = _Deposits()
        _open[number] = weakref.ref(deposits, functools.partial(_open.pop, number))
        ctx.tables = tables  # only their shapes matter, so they may be changed before backward
        ctx.set_materialize_grads(False)
        return new_token(number)

    @staticmethod
    def backward(ctx: Any, count: Tensor | None) -> tuple[Tensor | None, ...]:
        tables, deposits = ctx.tables, ctx.deposits.pop(this_pass := current_backward_pass(), [])
        if len(deposits) != (0 if count is None else int(count)):
            raise RuntimeError(
                f"embedding: {len(deposits)} gradients left the compiled graph, instead of {count}"
            )
        gradients = _gradients(tables, deposits, this_pass)
        if len(tables) >= MANY_TABLES and pass_fills_every_leaf():
            gradients = store_first_gradients(tables, gradients)
        return tuple(map(gradients.get, range(len(tables))))


def token_for(tables: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled():
        return (_Token.apply if functorch_is_active() else _Token.apply_to_plain)(*tables)  # type: ignore[no-any-return]
    with torch.enable_grad():  # the graph may turn it on by itself
        return token_for(tables)


@cost_of(deposit)
def _deposit_cost(
    result: Any, token: Any, site: int, plan: str, slots: Any, places: Any, *terms: Any
) -> Cost:
    return Cost(0, size_of(terms), size_of(terms), tables=len(slots))
