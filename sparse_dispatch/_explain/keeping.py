"""Undoes what a run of the user's function changes."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._explain import dynamo
from sparse_dispatch.lowering.torch_internals import (
    leaves,
    storage_of,
    tensor_slots,
    version_of,
    without_torch_function,
)

# The schemas of batch normalisation do not say that it writes to these.
_WRITTEN_UNDECLARED = ("running_mean", "running_var")


def _refill(container: dict[Any, Any], contents: dict[Any, Any]) -> None:
    """In place, because Dynamo's guards know the container."""
    for key in container.keys() - contents.keys():
        del container[key]
    container.update({key: x for key, x in contents.items() if container.get(key, container) is not x})


def _memory(x: Tensor) -> int:
    return id(x) if is_sparse(x) else storage_of(x)


def _put_back(x: Tensor, saved: Tensor) -> None:
    with torch.inference_mode(x.is_inference()), torch.no_grad():
        (x.resize_as_sparse_(saved) if is_sparse(x) else x).copy_(saved)


class Keeper:
    """A tensor that was there before is copied only if something is about to write to it."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._versions: dict[int, tuple[Tensor, int | None]] = {}
        self._new: set[int] = set()

    def keep(self, x: Tensor) -> None:
        """Its gradient, its version and its pattern."""
        if id(x) in self._versions:
            return
        with without_torch_function():
            self._versions[id(x)] = x, version_of(x)
            if x.is_leaf and x.requires_grad:
                self._undo.callback(self._set_grad, x, x.grad)
                x.grad = None
        if isinstance(x, SparseTensor):
            self._undo.callback(setattr, x, "_contents", x._contents)
            for contents in (x._contents, x._contents.root):
                self._undo.callback(_refill, vars(contents), dict(vars(contents)))

    @staticmethod
    def _set_grad(x: Tensor, grad: Tensor | None) -> None:
        with without_torch_function():
            x.grad = grad

    def before(self, operator: Any, args: Any, kwargs: Any) -> None:
        if not hasattr(operator, "overloadpacket"):
            return
        for parameter, value in dynamo.schema_arguments(operator, args, kwargs):
            if isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())
            elif getattr(parameter.alias_info, "is_write", False) or parameter.name in _WRITTEN_UNDECLARED:
                for x in leaves(value):
                    if isinstance(x, Tensor) and not x.is_meta and _memory(x) not in self._new:
                        self._versions.setdefault(id(x), (x, version_of(x)))
                        alias = x if is_sparse(x) else x.detach()
                        self._undo.callback(_put_back, alias, alias.clone())

    def after(self, inputs: Any, result: Any) -> None:
        old = {_memory(x) for x in leaves(inputs) if isinstance(x, Tensor)}
        dense = not any(map(is_sparse, leaves(inputs)))
        if dense:  # or the result may be a view of a sparse tensor's values
            self._new |= {_memory(x) for x in leaves(result) if isinstance(x, Tensor)} - old

    def _restore_versions(self) -> None:
        with without_torch_function():
            for x, version in reversed(self._versions.values()):
                if version is not None and version_of(x) != version:
                    dynamo.set_version(x, version)

    @contextlib.contextmanager
    def keeping(self, modules: Sequence[nn.Module], tensors: Sequence[Tensor]) -> Iterator[None]:
        self._undo, self._versions, self._new = contextlib.ExitStack(), {}, set()
        with self._undo as undo:
            undo.callback(self._restore_versions)
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            undo.enter_context(torch.random.fork_rng(gpus))
            undo.callback(random.setstate, random.getstate())
            if numpy := sys.modules.get("numpy"):
                undo.callback(numpy.random.set_state, numpy.random.get_state())
            refuse = functools.partial(torch.compiler.disable(_refuse_step), threading.get_ident())
            undo.enter_context(register_optimizer_step_pre_hook(refuse))
            for module in modules:
                for container in (vars(module), *tensor_slots(module)):
                    undo.callback(_refill, container, dict(container))
            for x in tensors:
                self.keep(x)
            yield


def _refuse_step(thread: int, optimizer: Any, *_: Any) -> None:
    if threading.get_ident() == thread:
        raise ValueError(
            f"explain: the function calls {type(optimizer).__name__}.step(), which would change the weights; "
            "have it return the loss, and pass optimizer= to explain"
        )
