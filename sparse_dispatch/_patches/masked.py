"""Sends the reductions of `torch.masked` to our rules. Their code is swapped, so old references follow."""

import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import MASKED
from sparse_dispatch._patches.patching import Edit, located, patch


def _reduce(stock: Any, name: str, input: Any, *args: Any, **kwargs: Any) -> Any:
    # To Dynamo, a native tensor in a graph of this backend has the methods of ours.
    if isinstance(input, SparseTensor) or (torch.compiler.is_dynamo_compiling() and is_sparse(input)):
        return input._by_rule("masked." + name, *args, **kwargs)
    return stock(input, *args, **kwargs)


def _forward(*args: Any, _ours: Any, _stock: Any, _name: str, **kwargs: Any) -> Any:
    """It runs with the globals of the function that it replaces, so it gets all else as defaults."""
    return _ours(_stock, _name, *args, **kwargs)


def _edits() -> Iterator[Edit]:
    for owner, name in map(located, MASKED.targets):
        function = getattr(owner, name)
        stock = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
        stock.__kwdefaults__ = function.__kwdefaults__
        ours = {"_ours": _reduce, "_stock": stock, "_name": name}
        yield function, "__signature__", inspect.signature(function)
        yield function, "__kwdefaults__", {**function.__kwdefaults__, **ours}
        yield function, "__code__", _forward.__code__


def install() -> None:
    patch(MASKED, _edits)
