"""Sends eager lookups with `sparse=True` to ours, if the table is a parameter of a wrapped module."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._embeddings import functional, per_sample
from sparse_dispatch._embeddings.gradients import gradient_of_rows
from sparse_dispatch._embeddings.table import is_wrapped
from sparse_dispatch._patches.manifest import LOOKUPS
from sparse_dispatch._patches.patching import Edit, Function, located, patch, swapping_code
from sparse_dispatch.lowering import torch_internals as internals

_library = torch.library.Library("aten", "IMPL")


def _is_ours(table: Any, *others: Any) -> bool:
    # Another backend may be tracing it, or a transform that cannot take a sparse gradient.
    is_traced = torch.compiler.is_compiling() or internals.jit_is_tracing()
    if is_traced or internals.functorch_is_active() or not is_wrapped(table):
        return False
    return all(internals.has_plain_storage(x) for x in (table, *others) if isinstance(x, Tensor))


@internals.never_compiled
def _look_up(ours: Function, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    table, sparse = functional.table_and_flag(ours, args, kwargs)
    if sparse and isinstance(ids := args[0] if args else kwargs.get("input"), Tensor):
        if per_sample.is_active() and internals.is_transformed(table) and table.requires_grad:
            given = inspect.signature(stock).bind(*args, **kwargs)
            given.apply_defaults()
            return per_sample.look_up(stock, **given.arguments)
        takes_nested = ids.is_nested and ours is functional.embedding_bag
        if _is_ours(table, *(() if takes_nested else (*args, *kwargs.values()))):
            return ours(*args, **kwargs)
    return stock(*args, **kwargs)


@internals.never_compiled
def _sparse_backward(grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Any:
    """`torch.embedding` is a builtin, whose code cannot be swapped. Only `sparse=True` leads here."""
    table = internals.sparsely_read_leaf(internals.current_backward_node())
    if _is_ours(table, grad, ids):
        return gradient_of_rows(grad, ids, rows, padding, by_frequency)
    return torch.ops.aten.embedding_sparse_backward.default.decompose(grad, ids, rows, padding, by_frequency)


def _edits() -> Iterator[Edit]:
    for owner, name in map(located, LOOKUPS.targets):
        stock = getattr(owner, name)
        yield from swapping_code(stock, functools.partial(_look_up, functional.LOOKUPS[stock]))
    for key in ("AutogradCPU", "AutogradCUDA"):  # here, so that it is done once and only if the rest fits
        _library.impl("embedding_sparse_backward", _sparse_backward, key)


def install() -> None:
    patch(LOOKUPS, _edits)
