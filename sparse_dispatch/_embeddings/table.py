"""The parameter class through which `wrap(module)` reaches lookups in eager mode."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch._core.activation import first_use
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.functional import LOOKUPS, embedding_bag, raw_embedding, table_and_flag
from sparse_dispatch.lowering.torch_internals import (
    functorch_is_active,
    map_instances,
    never_compiled,
    without_torch_function,
)

FORMAT_VERSION = 1


def _is_ours(lookup: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or functorch_is_active():
        return False  # another backend is tracing it, or a transform that cannot take a sparse gradient
    table, sparse = table_and_flag(lookup, args, kwargs)
    ids = args[1 if lookup is raw_embedding else 0] if len(args) > 1 else None
    if lookup is not embedding_bag and getattr(ids, "is_nested", False):
        return False
    with without_torch_function():
        return bool(sparse) and isinstance(table, Table) and table.is_floating_point() and not table.is_meta


class Table(nn.Parameter):
    """A Parameter like any other, except that a lookup with `sparse=True` runs ours."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if SparseTensor in types:
            return NotImplemented
        if func in LOOKUPS and _is_ours(LOOKUPS[func], args, kwargs):
            with without_torch_function() if _are_plain(types) else contextlib.nullcontext():
                return LOOKUPS[func](*args, **kwargs)
        if func is torch.autograd.grad or func is torch.autograd.backward:
            # Backward would inherit the state below, in which SparseTensor has no rules.
            if (edges := _with_edges(args, kwargs)) is not None:
                return func(*edges[0], **edges[1])
        elif not _are_plain(types):
            args, kwargs = map_instances(Table, _as_plain, (args, kwargs))
            return func(*args, **kwargs)
        with without_torch_function():
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _load, (FORMAT_VERSION, self.data, self.requires_grad, vars(self))


def _are_plain(types: Sequence[type]) -> bool:
    return len(types) == 1 or all(kind is Tensor or kind is Table for kind in types)


def _as_plain(table: Table) -> Tensor:
    with without_torch_function():
        return table.as_subclass(Tensor)


def _with_edges(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The arguments of `grad` or `backward`, with each table among the inputs as its edge in the graph."""

    def edge(table: Table) -> Any:
        return torch.autograd.graph.get_gradient_edge(table) if table.requires_grad else _as_plain(table)

    return None if kwargs.get("materialize_grads") else map_instances(Table, edge, (args, kwargs))


# Pickled modules name this function by its path.
def _load(version: int, data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> Table:
    if version != FORMAT_VERSION:
        raise ValueError(f"this table was saved in format {version}; upgrade sparse_dispatch to load it")
    first_use()
    table = Table(data, requires_grad)
    vars(table).update(attributes)
    return table


torch.serialization.add_safe_globals([_load])


def _may_be_looked_up(module: nn.Module) -> bool:
    """Stock layers are known. Other code may pass any matrix that it holds to the functional forms."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.ParameterList | nn.ParameterDict):
        return True
    stock = [kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.nn.")]
    return stock == [nn.Module]


def _candidates(root: nn.Module) -> Iterator[nn.Parameter]:
    for module in filter(_may_be_looked_up, root.modules()):
        yield from module.parameters(recurse=False)


def wrap_tables(root: nn.Module) -> None:
    for p in _candidates(root):
        if type(p) is nn.Parameter and not is_sparse(p) and p.dim() == 2 and p.is_floating_point():
            p.__class__ = Table


def unwrap_tables(root: nn.Module) -> None:
    for p in root.parameters():
        if type(p) is Table:
            p.__class__ = nn.Parameter  # type: ignore[assignment]
