"""Keeps a sparse weight's pattern under the functions of `nn.init` that do not ask a tensor subclass."""

import functools
from collections.abc import Iterator
from typing import Any

from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._patches.manifest import INIT
from sparse_dispatch._patches.patching import Edit, located, patch, swapping_code

_RULES = {
    "_no_grad_fill_": "nn.init.constant_",
    "_no_grad_zero_": "nn.init.zeros_",
    "_no_grad_trunc_normal_": "nn.init.trunc_normal_",
}


def _initialise(name: str, stock: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensor, SparseTensor):
        return tensor._by_rule(_RULES[name], *args, **kwargs)
    return stock(tensor, *args, **kwargs)


def _edits() -> Iterator[Edit]:
    for owner, name in map(located, INIT.targets):
        yield from swapping_code(getattr(owner, name), functools.partial(_initialise, name))


def install() -> None:
    patch(INIT, _edits)
