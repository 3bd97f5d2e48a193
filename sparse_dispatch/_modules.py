"""Converting the tensors that a module holds, and those that it is given later."""

import contextlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparse_dispatch._core.activation import first_use
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.table import mark, unmark
from sparse_dispatch.lowering.torch_internals import (
    load_hooks,
    remove_load_hook,
    set_tensor_slots,
    state_dict_hooks,
    tensor_slots,
)

M = TypeVar("M", bound=nn.Module)
_LENDER = "torch.nn.utils._named_member_accessor"


def _unwrapped(x: Tensor) -> Tensor:
    return unwrap_tensor(x) if isinstance(x, SparseTensor) else x


# Pickled modules name this function by its path.
def _save_natively(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, _ in _named_tensors(module):
        if isinstance(state.get(prefix + name), SparseTensor) and not state[prefix + name].requires_grad:
            state[prefix + name]._is_saved_natively = True


# Pickled modules name this function by its path.
def _load_non_zeros(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A dense tensor loads into a sparse one, whose pattern becomes its non-zeros."""
    for name, x in _named_tensors(module):
        loaded = state.get(prefix + name)
        is_dense = isinstance(loaded, Tensor) and not is_sparse(loaded)
        if isinstance(x, SparseTensor) and is_dense and state[prefix + name].shape == x.shape:
            layout, blocksize = x._pattern.format
            entries: Any = wrap_tensor(state[prefix + name].detach().to_sparse(x._sparse_dims))
            state[prefix + name] = entries.to_sparse(layout=layout, blocksize=blocksize)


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


def in_place_of(x: Tensor, result: Tensor) -> Tensor:
    if isinstance(x, nn.Parameter) and result is not x:
        # An optimizer may already hold the parameter. Only one that a live graph uses cannot be swapped.
        with contextlib.suppress(RuntimeError):
            torch.utils.swap_tensors(x, result)
            return x
    return result


def _convert(root: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    slots = [(module, name, x) for module in root.modules() for name, x in _sparse_attributes(module)]
    # All are converted before any is replaced, so that a bad one leaves the module as it was.
    originals = {id(x): x for _, _, x in slots}
    results = {key: _converted(x, convert) for key, x in originals.items()}
    results = {key: in_place_of(x, results[key]) for key, x in originals.items()}
    for module, name, x in slots:
        setattr(module, name, results[id(x)])


# Pickled modules name this class by its path.
class _WrappedSlots(dict[str, Any]):
    """The parameters or the buffers of a wrapped module. Every way of replacing one ends here."""

    def __setitem__(self, name: str, x: Any) -> None:
        # What `functional_call` lends to the module is not the module's to change.
        if not torch.compiler.is_compiling() and sys._getframe(1).f_globals.get("__name__") != _LENDER:
            x = in_place_of(x, _converted(x, wrap_tensor)) if is_sparse(x) else x
            mark(x, self)
        super().__setitem__(name, x)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WrappedSlots, (), dict(self)

    def __setstate__(self, tensors: dict[str, Any]) -> None:
        first_use()
        self.update(tensors)
        for x in tensors.values():
            mark(x, self)


torch.serialization.add_safe_globals([_WrappedSlots])


def _wrapped(slots: dict[str, Any]) -> dict[str, Any]:
    wrapped = slots if isinstance(slots, _WrappedSlots) else _WrappedSlots()
    wrapped.__setstate__(dict(slots.items()))
    # TorchScript and DeepSpeed have containers of their own, which must stay.
    return wrapped if type(slots) in (dict, OrderedDict) else slots


def wrap_module(root: M) -> M:
    _convert(root, wrap_tensor)
    for module in root.modules():
        parameters, buffers = tensor_slots(module)
        has_sparse_buffer = any(map(is_sparse, buffers.values()))
        if parameters or _sparse_attributes(module):
            set_tensor_slots(
                module, _wrapped(parameters), _wrapped(buffers) if has_sparse_buffer else buffers
            )
            if _save_natively not in state_dict_hooks(module).values():
                module.register_state_dict_post_hook(_save_natively)
            if _sparse_attributes(module) and _load_non_zeros not in load_hooks(module).values():
                module.register_load_state_dict_pre_hook(_load_non_zeros)
    return root


def unwrap_module(root: M) -> M:
    for module in root.modules():
        set_tensor_slots(module, *(dict(x) if type(x) is _WrappedSlots else x for x in tensor_slots(module)))
        hooks = state_dict_hooks(module)
        for key in [key for key, hook in hooks.items() if hook is _save_natively]:
            del hooks[key]
        remove_load_hook(module, _load_non_zeros)
    for p in root.parameters():
        unmark(p)
    _convert(root, _unwrapped)
    return root
