"""A model whose inputs, outputs, parameters and buffers are all plain tensors, for the time of a trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparse_dispatch._backend.constructors import CONSTRUCTORS, SPARSIFYING_METHODS, sparsify
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor, showing_layouts
from sparse_dispatch._embeddings.functional import LOOKUPS, table_and_flag
from sparse_dispatch._export.arrays import Arrays, arrays_of_result
from sparse_dispatch._export.calls import Calls
from sparse_dispatch._export.inputs import PlainInputs
from sparse_dispatch._export.torch_internals import share_slots
from sparse_dispatch.lowering import torch_internals as internals
from sparse_dispatch.lowering.kernels.select import runs_cpp

_SPARSIFYING = {getattr(Tensor, name): name for name in SPARSIFYING_METHODS}


class _AsTheBackend(TorchFunctionMode):
    """Makes the substitutions that the backend makes in Dynamo."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = Calls()
        self._constants: dict[int, tuple[Tensor, SparseTensor]] = {}

    def _traced(self, x: Tensor) -> Tensor:
        """A sparse tensor in a list or a closure becomes constants of the graph."""
        if not is_sparse(x) or (isinstance(x, SparseTensor) and internals.is_traced(x._stored)):
            return x
        if id(x) not in self._constants:
            with internals.outside_every_mode(), internals.with_torch_function():
                arrays = Arrays(x)
            self._constants[id(x)] = x, arrays.assemble([t.view(t.shape) for t in arrays.tensors])
        return self._constants[id(x)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = internals.map_instances(Tensor, self._traced, (args, kwargs or {}))
        if func in _SPARSIFYING and not is_sparse(args[0]):
            return self.calls.run(sparsify, (_SPARSIFYING[func], *args), kwargs)
        if func in LOOKUPS:
            table, sparse = table_and_flag(LOOKUPS[func], args, kwargs)
            # A GPU's kernel reads addresses that Python lists, so Inductor's own lookups serve there.
            is_ours = sparse and runs_cpp(table) and not is_sparse(table) and table.is_floating_point()
            func = LOOKUPS[func] if is_ours else func
        return self.calls.run(CONSTRUCTORS.get(func, func), args, kwargs)


class _Held(NamedTuple):
    module: nn.Module
    name: str
    arrays: Arrays


class PlainModel(nn.Module):
    """It shares the model's slots, so that the program's parameters keep their names."""

    is_for_our_passes = True  # see _patches/exporting.py

    def __init__(self, model: Callable[..., Any], inputs: PlainInputs, held: list[_Held]) -> None:
        super().__init__()

        # A closure, as export would take the model for a submodule, and look through the rest for tensors.
        def forward(*args: Any, **kwargs: Any) -> Any:
            call = inputs.assemble(args, kwargs)
            with _assembled(held), showing_layouts():
                with _AsTheBackend() as mode:
                    results = model(*call.args, **call.kwargs)
                results = mode.calls.rewritten(results)
            for arrays in inputs.sparse:
                arrays.require_same_pattern("an input")
                arrays.check_order()
            return internals.map_instances(SparseTensor, arrays_of_result, results)

        forward.__signature__ = inputs.signature  # type: ignore[attr-defined]
        self.forward = forward
        if isinstance(model, nn.Module):
            share_slots(self, model)
            self.training = model.training


@contextlib.contextmanager
def _assembled(held: list[_Held]) -> Iterator[None]:
    tensors: dict[Arrays, SparseTensor] = {}  # tied weights stay tied
    try:
        for module, name, arrays in held:
            if arrays not in tensors:
                tensors[arrays] = arrays.assemble([getattr(module, f"{name}_{x}") for x in arrays.names])
            vars(module)[name] = tensors[arrays]
        yield
        for module, name, arrays in held:
            arrays.require_same_pattern(name, getattr(module, name))
    finally:
        for module, name, _ in held:
            vars(module).pop(name, None)


@contextlib.contextmanager
def holding_arrays(model: Callable[..., Any]) -> Iterator[list[_Held]]:
    """Meanwhile a sparse `weight` of the model is `weight_values`, `weight_col_indices` and so on."""
    found: dict[int, Arrays] = {}
    held = []
    with contextlib.ExitStack() as restore:
        for module in model.modules() if isinstance(model, nn.Module) else ():
            parameters, buffers = internals.tensor_slots(module)
            sparse = [
                (slots, name, x)
                for slots in (parameters, buffers, vars(module))
                for name, x in slots.items()
                if is_sparse(x)
            ]
            for slots in (parameters, buffers, vars(module)) if sparse else ():
                restore.callback(_refill, slots, dict(slots))
            for slots, name, x in sparse:
                arrays = found[id(x)] = found.get(id(x)) or Arrays(x)
                del slots[name]
                buffers.update(zip([f"{name}_{part}" for part in arrays.names], arrays.tensors, strict=True))
                if slots is parameters:
                    parameters[f"{name}_values"] = nn.Parameter(buffers.pop(f"{name}_values"), False)
                held.append(_Held(module, name, arrays))
        yield held


def _refill(slots: dict[str, Any], contents: dict[str, Any]) -> None:
    slots.clear()
    slots.update(contents)
