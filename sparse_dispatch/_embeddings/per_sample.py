"""The gradients of tables under `vmap(grad(f))`, for which stock PyTorch has no sparse form.

Under vmap all samples share one pattern. So a lookup reads a small dense table of the rows that any sample
wants, and the gradient of that table is the values of the sparse one.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.fallback import Fallback, announce
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch.lowering.kernels.features import checked_ids
from sparse_dispatch.lowering.torch_internals import (
    flatten,
    leaves,
    out_of_ended_transform,
    outside_transforms,
    unflatten,
    without_wrappers,
)


class _Anchor(torch.autograd.Function):
    """A zero that seems to depend on the table, so that backward visits what it is added to."""

    generate_vmap_rule = True

    @staticmethod
    def forward(table: Tensor) -> Tensor:
        return table.new_zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        return None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent.new_zeros(())


class _Table:
    def __init__(self, original: Tensor) -> None:
        self.original, self.is_watched, self.has_dense_gradient = original, False, False
        self.parts: list[tuple[Tensor, Tensor]] = []  # rows, and their gradient

    def _see(self, grad: Tensor | None) -> None:
        self.has_dense_gradient |= grad is not None

    def rows(self, tracked: Tensor, wanted: Tensor) -> Tensor:
        if not self.is_watched:
            self.is_watched = True
            tracked.register_hook(self._see)
        rows: Tensor = self.original[wanted] + _Anchor.apply(tracked)
        rows.register_hook(lambda grad: self.parts.append((wanted, grad)))
        return rows

    def gradient(self, dense: Tensor) -> Tensor:
        parts = [(rows, out_of_ended_transform(grad)) for rows, grad in self.parts if grad is not None]
        if not parts:
            return dense
        with outside_transforms():
            rows = torch.cat([rows for rows, _ in parts])
            distinct, places = rows.unique(return_inverse=True)
            pattern = Pattern.coo(distinct[None], dense.shape[:1], True)
        values = torch.cat([grad for _, grad in parts])
        if self.has_dense_gradient:
            return dense.index_add(0, rows, values)
        return from_values(
            pattern, values.new_zeros((len(distinct), dense.size(1))).index_add(0, places, values)
        )


# By the id of each argument, as the function that is differentiated sees it.
_tables: ContextVar[dict[int, _Table] | None] = ContextVar("per_sample_tables", default=None)


def is_active() -> bool:
    return _tables.get() is not None


def look_up(stock: Callable[..., Tensor], **given: Any) -> Tensor:
    """`given` are all the arguments of `F.embedding` or `F.embedding_bag`."""
    weight, ids, padding = given["weight"], given["input"], given["padding_idx"]
    table, name = (_tables.get() or {}).get(id(weight)), stock.__name__
    if table is None or given["max_norm"] is not None or not -len(weight) <= (padding or 0) < len(weight):
        announce(Fallback(name, "a dense gradient for a computed table"))
        return stock(**given | {"sparse": False})
    with outside_transforms():
        wanted = checked_ids(without_wrappers(ids).flatten(), len(weight), name)
        if padding is not None:
            wanted = torch.cat([wanted, wanted.new_full((1,), padding := padding % len(weight))])
        wanted = wanted.unique()
        padding = None if padding is None else int(torch.searchsorted(wanted, padding))
    places = torch.searchsorted(wanted, ids.long().contiguous()).to(ids.dtype)
    return stock(
        **given
        | {"input": places, "weight": table.rows(weight, wanted), "padding_idx": padding, "sparse": False}
    )


def differentiate(
    grad: Callable[[Any], Any], func: Callable[..., Any], argnums: Any, args: Sequence[Any]
) -> Any:
    """grad(func) gives the gradients of the arguments at `argnums`, and the value."""
    tables: list[_Table] = []

    def chosen(values: Sequence[Any]) -> list[Any]:
        return leaves([values[i] for i in leaves(argnums)])

    @functools.wraps(func)
    def watched(*values: Any, **kwargs: Any) -> Any:
        tables[:] = map(_Table, chosen(args))
        token = _tables.set(dict(zip(map(id, chosen(values)), tables, strict=True)))
        try:
            return func(*values, **kwargs)
        finally:
            _tables.reset(token)

    grads, value = grad(watched)
    if not any(table.parts for table in tables):
        return grads, value
    flat, spec = flatten(grads)
    return unflatten([table.gradient(x) for table, x in zip(tables, flat, strict=True)], spec), value
