"""Converting the sparse tensors that a module holds."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.table import unwrap_tables, wrap_tables
from sparse_dispatch.lowering.torch_internals import state_dict_hooks

M = TypeVar("M", bound=nn.Module)


def _unwrapped(x: Tensor) -> Tensor:
    return unwrap_tensor(x) if isinstance(x, SparseTensor) else x


# Pickled modules name this function by its path.
def _save_natively(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, _ in _named_tensors(module):
        if isinstance(state.get(prefix + name), SparseTensor) and not state[prefix + name].requires_grad:
            state[prefix + name]._is_saved_natively = True


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _sparse_attributes(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, x) for name, x in (*_named_tensors(module), *vars(module).items()) if is_sparse(x)]


def _converted(x: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    if not isinstance(x, nn.Parameter):
        return convert(x)
    with torch.no_grad():
        if (data := convert(x)) is x:
            return x
        parameter = nn.Parameter(data, x.requires_grad)
        parameter.grad = None if x.grad is None else convert(x.grad)
    return parameter


def _convert(root: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    slots = [(module, name, x) for module in root.modules() for name, x in _sparse_attributes(module)]
    # All are converted before any is replaced, so that a bad one leaves the module as it was.
    originals = {id(x): x for _, _, x in slots}
    results = {key: _converted(x, convert) for key, x in originals.items()}
    for key, x in originals.items():
        if isinstance(x, nn.Parameter) and results[key] is not x:
            # An optimizer may already hold the parameter. Only one that a live graph uses cannot be swapped.
            with contextlib.suppress(RuntimeError):
                torch.utils.swap_tensors(x, results[key])
                results[key] = x
    for module, name, x in slots:
        setattr(module, name, results[id(x)])


def wrap_module(root: M) -> M:
    _convert(root, wrap_tensor)
    wrap_tables(root)
    for module in root.modules():
        if _sparse_attributes(module) and _save_natively not in state_dict_hooks(module).values():
            module.register_state_dict_post_hook(_save_natively)
    return root


def unwrap_module(root: M) -> M:
    _convert(root, _unwrapped)
    unwrap_tables(root)
    for hooks in map(state_dict_hooks, root.modules()):
        for key in [key for key, hook in hooks.items() if hook is _save_natively]:
            del hooks[key]
    return root
