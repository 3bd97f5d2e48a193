"""Sends the reductions of `torch.masked` to our rules. Their code is swapped, so old references follow."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import MASKED
from sparse_dispatch._patches.patching import Edit, located, patch, swapping_code


def _reduce(name: str, stock: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    # To Dynamo, a native tensor in a graph of this backend has the methods of ours.
    if isinstance(input, SparseTensor) or (torch.compiler.is_dynamo_compiling() and is_sparse(input)):
        return input._by_rule("masked." + name, *args, **kwargs)
    return stock(input, *args, **kwargs)


def _edits() -> Iterator[Edit]:
    for owner, name in map(located, MASKED.targets):
        yield from swapping_code(getattr(owner, name), functools.partial(_reduce, name))


def install() -> None:
    patch(MASKED, _edits)
