"""A model whose inputs, outputs, parameters and buffers are all plain tensors, for the time of a trace."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparse_dispatch._backend.constructors import CONSTRUCTORS, SPARSIFYING_METHODS, sparsify
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.tensor import SparseTensor, showing_layouts
from sparse_dispatch._embeddings.functional import LOOKUPS, table_and_flag
from sparse_dispatch._export.arrays import Arrays, arrays_of_result
from sparse_dispatch._export.calls import Calls
from sparse_dispatch._export.torch_internals import children_of, share_slots, unspecified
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


def _plain_inputs(value: Any, spec: Any, found: list[Arrays]) -> tuple[Any, Any]:
    """An argument and its entry in `dynamic_shapes`, with arrays for each sparse tensor."""
    if is_sparse(value):
        found.append(arrays := Arrays(value, spec))
        return arrays.tensors, arrays.dynamic_shapes()
    if not any(map(is_sparse, internals.leaves(value))):
        return value, unspecified(value) if spec is None else spec
    children, structure = children_of(value)
    if isinstance(spec, dict) and isinstance(value, dict):
        spec = [spec.get(key) for key in value]
    pairs = [_plain_inputs(*x, found) for x in zip(children, spec or [None] * len(children), strict=True)]
    values, specs = map(list, zip(*pairs, strict=True))
    is_builtin = isinstance(value, tuple | list | dict)
    return internals.unflatten(values, structure), internals.unflatten(
        specs, structure
    ) if is_builtin else specs


class PlainModel(nn.Module):
    """It shares the model's slots, so that the program's parameters keep their names."""

    is_for_our_passes = True  # see _patches/exporting.py

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        super().__init__()
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        bound = signature.bind(*args, **kwargs)
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        if isinstance(dynamic_shapes, dict) and (unknown := dynamic_shapes.keys() - bound.arguments.keys()):
            raise ValueError(f"export: dynamic_shapes names {sorted(unknown)}, not {list(bound.arguments)}")
        if isinstance(dynamic_shapes, tuple | list):
            if len(dynamic_shapes) != len(bound.arguments):
                raise ValueError(
                    f"export: dynamic_shapes needs one entry for each of {list(bound.arguments)}"
                )
            dynamic_shapes = dict(zip(bound.arguments, dynamic_shapes, strict=True))

        inputs: list[Arrays] = []
        specs = {}
        for name, value in bound.arguments.items():
            bound.arguments[name], specs[name] = _plain_inputs(
                value, (dynamic_shapes or {}).get(name), inputs
            )
        given, structure = internals.flatten(dict(signature.bind(*args, **kwargs).arguments))
        is_input_sparse = list(map(is_sparse, given))
        held: list[tuple[nn.Module, str, Arrays]] = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            call, remaining = signature.bind(*args, **kwargs), iter(inputs)
            leaves = zip(structure.flatten_up_to(dict(call.arguments)), is_input_sparse, strict=True)
            assembled = [next(remaining).assemble(x) if sparse else x for x, sparse in leaves]
            call.arguments = internals.unflatten(assembled, structure)
            with _assembled(held), showing_layouts(), _AsTheBackend() as mode:
                results = model(*call.args, **call.kwargs)
            with showing_layouts():
                results = mode.calls.rewritten(results)
            for arrays in inputs:
                arrays.check_indices()
            return internals.map_instances(SparseTensor, arrays_of_result, results)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward
        # Arguments that came by keyword still do.
        plain = {**bound.arguments, **bound.kwargs}
        self.example = lambda: (bound.args[: len(args)], {name: plain[name] for name in kwargs}, specs)
        self.hold = held.append
        if isinstance(model, nn.Module):
            share_slots(self, model)
            self.training = model.training


@contextlib.contextmanager
def _assembled(held: list[tuple[nn.Module, str, Arrays]]) -> Iterator[None]:
    tensors: dict[Arrays, SparseTensor] = {}  # tied weights stay tied
    try:
        for module, name, arrays in held:
            if arrays not in tensors:
                tensors[arrays] = arrays.assemble([getattr(module, f"{name}_{x}") for x in arrays.names])
            vars(module)[name] = tensors[arrays]
        yield
    finally:
        for module, name, _ in held:
            vars(module).pop(name, None)


@contextlib.contextmanager
def holding_arrays(model: Callable[..., Any], plain: PlainModel) -> Iterator[None]:
    """Meanwhile a sparse `weight` of the model is `weight_values`, `weight_col_indices` and so on."""
    found: dict[int, Arrays] = {}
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
                plain.hold((module, name, arrays))
        yield


def _refill(slots: dict[str, Any], contents: dict[str, Any]) -> None:
    slots.clear()
    slots.update(contents)
