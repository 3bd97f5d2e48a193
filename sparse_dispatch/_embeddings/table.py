"""Which matrices belong to wrapped or compiled modules. They stay plain parameters, with a mark."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sparse_dispatch._core.activation import first_use
from sparse_dispatch._core.layout import is_sparse

_MARK = "_is_wrapped_by_sparse_dispatch"
# The slots that hold each parameter, by its id: `swap_tensors` takes the mark, and refuses weak references.
_holders: weakref.WeakValueDictionary[int, dict[str, Any]] = weakref.WeakValueDictionary()


def mark(p: Any, holder: dict[str, Any] | None = None) -> None:
    if type(p) is nn.Parameter and not is_sparse(p) and p.dim() == 2 and p.is_floating_point():
        vars(p)[_MARK] = True
        if holder is not None:
            _holders[id(p)] = holder


def sparse_tables(root: nn.Module) -> set[Tensor]:
    """The weights of the layers with `sparse=True`."""
    layers = [layer for layer in root.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return {p for layer in layers if layer.sparse for p in layer.parameters(recurse=False)}


def mark_tables(root: nn.Module) -> None:
    for table in sparse_tables(root):
        mark(table)


def unmark(p: Tensor) -> None:
    vars(p).pop(_MARK, None)
    _holders.pop(id(p), None)


def is_wrapped(p: Any) -> bool:
    return type(p) is nn.Parameter and (
        _MARK in vars(p) or any(p is held for held in _holders.get(id(p), {}).values())
    )


# Modules that were pickled in format 1 name this function by its path.
def _load(version: int, data: Tensor, requires_grad: bool, attributes: dict[str, Any]) -> nn.Parameter:
    if version != 1:
        raise ValueError(f"this table was saved in format {version}; upgrade sparse_dispatch to load it")
    first_use()
    mark(table := nn.Parameter(data, requires_grad))
    vars(table).update(attributes)
    return table


torch.serialization.add_safe_globals([_load])
