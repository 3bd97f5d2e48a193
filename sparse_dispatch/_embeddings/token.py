"""How a table's gradient gets out of backward.

Note [Gradient tokens]
A compiled backward graph can return only dense tensors of shapes that its inputs have. So the graph gets the
table detached, and with it a token: a scalar made from the table by an autograd Function. The backward of
each lookup deposits its terms under the token's number, and gives the token a gradient of 1. The Function's
own backward then collects as many deposits as that gradient counts, and returns them as the table's gradient.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.table_gradient import PaddedTerms, Pending, selected, tensor_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.torch_internals import current_backward_pass

# A token, and a number for the lookup that keeps the compiler from merging equal deposits.
Site = tuple[Tensor, int]


def without_skipped(terms: Terms, kept: Tensor | None) -> Terms:
    """A copy of the terms that are kept; see Note [Pending gradients]. Their ids are private already."""
    (ids, sources, weights, x), kind = terms, Terms
    if kept is not None and runs_triton(kept.device):
        ids, kind = ids.where(kept, SKIPPED), PaddedTerms  # type: ignore[union-attr]
    elif kept is not None and not kept.all():
        ids, sources, weights, x = terms = selected(terms, kept)
        if sources is None:
            return terms
    weights = None if weights is None else weights.clone()
    return kind(ids, sources, weights, x.clone(memory_format=torch.contiguous_format))


def table_gradient(parts: Sequence[Terms], rows: int, dtype: torch.dtype) -> SparseTensor:
    return tensor_of(Pending(rows, dtype, tuple(parts)))


class _Deposits:
    def __init__(self) -> None:
        self.by_pass: dict[int, list[Terms]] = {}  # a pass that is not after the table leaves its own behind


_numbers = itertools.count()
_open: weakref.WeakValueDictionary[int, _Deposits] = weakref.WeakValueDictionary()


def _deposit(
    token: Tensor,
    site: int,
    ids: Tensor,
    sources: Tensor | None,
    weights: Any,
    x: Tensor,
    kept: Tensor | None,
) -> Tensor:
    if (deposits := _open.get(int(token))) is not None:
        terms = Terms(ids.clone(), None if sources is None else sources.clone(), weights, x)
        deposits.by_pass.setdefault(current_backward_pass(), []).append(without_skipped(terms, kept))
    return torch.ones_like(token)


deposit = define(
    "deposit_gradient(Tensor token, int site, Tensor ids, Tensor? sources, Tensor? weights, Tensor x, "
    "Tensor? kept) -> Tensor",
    _deposit,
    lambda token, *_: torch.empty_like(token),
    needs_host=True,
)


def new_token(number: int = 0) -> Tensor:
    return torch.full((), number, dtype=torch.float64, device="cpu")


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        number = next(_numbers)
        ctx.deposits = _open[number] = _Deposits()
        ctx.rows, ctx.dtype = table.size(0), table.dtype
        ctx.set_materialize_grads(False)
        return new_token(number)

    @staticmethod
    def backward(ctx: Any, count: Tensor | None) -> Tensor | None:
        parts = ctx.deposits.by_pass.pop(current_backward_pass(), [])
        if len(parts) != (0 if count is None else int(count)):
            raise RuntimeError(
                f"embedding: {len(parts)} gradients left the compiled graph, instead of {count}"
            )
        return table_gradient(parts, ctx.rows, ctx.dtype) if parts else None


def token_for(table: Tensor) -> Tensor:
    with torch.enable_grad():  # the graph may turn it on by itself
        token: Tensor = _Token.apply(table)
    return token


@cost_of(deposit)
def _deposit_cost(result: Any, token: Any, site: int, *terms: Any) -> Cost:
    return Cost(0, size_of(terms), size_of(terms[:-1]))
