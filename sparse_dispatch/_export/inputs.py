"""A call's arguments and their dynamic shapes, with arrays in place of each sparse tensor."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._export.arrays import Arrays
from sparse_dispatch._export.torch_internals import children_of, unspecified
from sparse_dispatch.lowering.torch_internals import flatten, leaves, unflatten


def _by_name(dynamic_shapes: Any, names: list[str]) -> dict[str, Any]:
    if isinstance(dynamic_shapes, tuple | list):
        if len(dynamic_shapes) != len(names):
            raise ValueError(f"export: dynamic_shapes needs one entry for each of {names}")
        return dict(zip(names, dynamic_shapes, strict=True))
    if unknown := sorted(set(dynamic_shapes or ()) - set(names)):
        raise ValueError(f"export: dynamic_shapes names {unknown}, not {names}")
    return dynamic_shapes or {}


class PlainInputs:
    """`args`, `kwargs` and `dynamic_shapes` are those to give to `torch.export.export`."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        self.signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        call = self.signature.bind(*args, **kwargs)
        given, self._structure = flatten(dict(call.arguments))
        self._are_sparse = list(map(is_sparse, given))
        self.sparse: list[Arrays] = []

        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection, or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        specs, self.dynamic_shapes = _by_name(dynamic_shapes, list(call.arguments)), {}
        for name, value in call.arguments.items():
            call.arguments[name], self.dynamic_shapes[name] = self._plain(value, specs.get(name))
        # Arguments that came by keyword still do.
        named = {**call.arguments, **call.kwargs}
        self.args, self.kwargs = call.args[: len(args)], {name: named[name] for name in kwargs}

    def _plain(self, value: Any, spec: Any) -> tuple[Any, Any]:
        if is_sparse(value):
            self.sparse.append(arrays := Arrays(value, spec))
            return arrays.tensors, arrays.dynamic_shapes()
        if not any(map(is_sparse, leaves(value))):
            return value, unspecified(value) if spec is None else spec
        children, structure = children_of(value)
        if isinstance(spec, dict) and isinstance(value, dict):
            spec = [spec.get(key) for key in value]
        pairs = [self._plain(*pair) for pair in zip(children, spec or [None] * len(children), strict=True)]
        values, specs = map(list, zip(*pairs, strict=True))
        is_builtin = isinstance(value, tuple | list | dict)  # any other container's shapes are a list
        return unflatten(values, structure), unflatten(specs, structure) if is_builtin else specs

    def assemble(self, args: Any, kwargs: Any) -> inspect.BoundArguments:
        """The model's own arguments, from the stand-ins for the plain ones."""
        call, remaining = self.signature.bind(*args, **kwargs), iter(self.sparse)
        given = zip(self._structure.flatten_up_to(dict(call.arguments)), self._are_sparse, strict=True)
        assembled = [next(remaining).assemble(x) if sparse else x for x, sparse in given]
        call.arguments = unflatten(assembled, self._structure)
        for arrays in self.sparse:
            arrays.check_indices()
        return call
