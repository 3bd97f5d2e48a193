"""Lets SparseTensor cross the boundaries of `torch.func.grad`, `vjp` and `vmap`.

A transform hides each argument in a wrapper of its own, on which no rule would run. So a sparse tensor goes
in and out as its values, and is put together again on the other side.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings import per_sample
from sparse_dispatch._patches.manifest import GRAD, VJP, VMAP
from sparse_dispatch._patches.patching import Function, patch, wrapping
from sparse_dispatch._rules.shared.broadcast import broadcast
from sparse_dispatch.lowering.torch_internals import (
    flatten,
    leaves,
    out_of_ended_transform,
    outside_transforms,
    spread_over,
    unflatten,
    vmap_is_active,
    without_wrappers,
)

Patterns = list[Pattern | None]


def _holds_sparse(tree: Any) -> bool:
    return any(isinstance(x, SparseTensor) for x in leaves(tree))


def _apart(tree: Any) -> tuple[Any, Patterns]:
    flat, spec = flatten(tree)
    if not _holds_sparse(flat):
        return tree, [None] * len(flat)
    flat = [coalesced(x) if isinstance(x, SparseTensor) else x for x in flat]
    patterns = [x._pattern.owned() if isinstance(x, SparseTensor) else None for x in flat]
    return unflatten([values_of(x) if isinstance(x, SparseTensor) else x for x in flat], spec), patterns


def _each(function: Callable[[Pattern, Tensor], Tensor], tree: Any, patterns: Patterns) -> Any:
    if not any(patterns):
        return tree
    flat, spec = flatten(tree)
    return unflatten([x if p is None else function(p, x) for p, x in zip(patterns, flat, strict=True)], spec)


def _rebuilt(pattern: Pattern, values: Tensor) -> Tensor:
    if any(out_of_ended_transform(t) is not t for t in pattern.index_parts):  # it was made inside
        pattern = pattern.mapped(out_of_ended_transform)
    return from_values(pattern, values)


_together = functools.partial(_each, _rebuilt)


class _Crossing:
    """`func` and its arguments, on values alone."""

    def __init__(self, func: Function, args: Any) -> None:
        parts = [_apart(x) for x in args]
        self.args, self.inputs = tuple(x for x, _ in parts), [patterns for _, patterns in parts]
        self.outputs: Patterns = []

        @functools.wraps(func)
        def call(*values: Any, **kwargs: Any) -> Any:
            result, self.outputs = _apart(func(*map(_together, values, self.inputs), **kwargs))
            return result

        self.func = call

    def gradients(self, grads: Any, argnums: Any) -> Any:
        if isinstance(argnums, int):
            return _together(grads, self.inputs[argnums])
        return tuple(map(self.gradients, grads, range(len(self.args)) if argnums is None else argnums))


def _grad(stock: Function, func: Function, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    bound = {key: x for key, x in kwargs.items() if _holds_sparse(x)}  # keywords get no gradient
    crossing = _Crossing(functools.partial(func, **bound) if bound else func, args)
    others = {key: x for key, x in kwargs.items() if key not in bound}

    def grad(func: Function) -> Any:
        return stock(func, argnums, has_aux, crossing.args, others)

    is_per_sample = vmap_is_active()
    grads, value = (
        per_sample.differentiate(grad, crossing.func, argnums, crossing.args)
        if is_per_sample
        else grad(crossing.func)
    )
    return crossing.gradients(grads, argnums), _together(value, crossing.outputs)


def _vjp(stock: Function, func: Function, *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    crossing = _Crossing(func, primals)
    output, pull_back, *aux = stock(crossing.func, *crossing.args, argnums=argnums, has_aux=has_aux)
    patterns = crossing.outputs[: len(leaves(output))]
    output, *aux = _together((output, *aux), crossing.outputs)
    if argnums is not None:  # jacrev, which goes on to reshape each gradient to its argument's shape
        chosen = [argnums] if isinstance(argnums, int) else argnums
        if any(patterns) or any(any(crossing.inputs[i]) for i in chosen):
            raise NotImplementedError(
                "jacrev: a Jacobian of or by a sparse tensor is not supported; use values()"
            )
        return output, pull_back, *aux

    def pull_back_sparse(cotangents: Any, *rest: Any, **options: Any) -> Any:
        cotangents = _each(lambda pattern, x: sample(wrap_tensor(x), pattern), cotangents, patterns)
        return crossing.gradients(pull_back(cotangents, *rest, **options), None)

    return output, pull_back_sparse, *aux


def _batch_of(pattern: Pattern, values: Tensor) -> Tensor:
    """Of tensors on one pattern, from their stacked values."""
    ones: Any = _rebuilt(pattern, values.new_ones(pattern.nnz, dtype=torch.bool))
    batched = broadcast(ones, (values.size(0), *pattern.shape))._pattern
    return from_values(batched, values.flatten(0, 1))


class _ChunksDiffer(Exception):
    """In their patterns, as the per-sample gradients of a table do. Stock vmap would join just the values."""


def _are_equal(a: Pattern | None, b: Pattern | None) -> bool:
    if a is None or b is None:
        return a is b
    with outside_transforms():
        pairs = zip(a.index_parts, b.index_parts, strict=True)
        return all(torch.equal(*map(without_wrappers, pair)) for pair in pairs)


def _vmap(stock: Function, func: Function, in_dims: Any, out_dims: Any, /, *rest: Any, **kwargs: Any) -> Any:
    options, args = rest[:2], rest[2:]
    flat, spec = flatten(args)
    dims = spread_over(in_dims, spec) if _holds_sparse(args) else None
    if dims and any(
        isinstance(x, SparseTensor) and dim is not None for x, dim in zip(flat, dims, strict=True)
    ):
        # Each member has its own pattern, so they run one at a time.
        columns = [None if dim is None else x.unbind(dim) for x, dim in zip(flat, dims, strict=True)]
        if len(sizes := {len(column) for column in columns if column is not None}) != 1 or 0 in sizes:
            raise ValueError(f"vmap: the mapped dimensions must have one size above 0, not {sorted(sizes)}")
        members = [
            [x if c is None else c[i] for x, c in zip(flat, columns, strict=True)] for i in range(min(sizes))
        ]
        results = [flatten(func(*unflatten(member, spec), **kwargs)) for member in members]
        output_spec, parts = results[0][1], zip(*(result for result, _ in results), strict=True)
        where = _out_dims(out_dims, output_spec)
        return unflatten(
            [x[0] if d is None else torch.stack(x, d) for x, d in zip(parts, where, strict=True)], output_spec
        )

    patterns: Patterns = []

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        earlier = list(patterns)
        result, patterns[:] = _apart(func(*args, **kwargs))
        if earlier and not all(map(_are_equal, earlier, patterns)):
            raise _ChunksDiffer
        if any(patterns) and any(dim != 0 for dim in leaves(out_dims)):
            raise NotImplementedError("vmap: a sparse result needs out_dims=0")
        return result

    try:
        return _each(_batch_of, stock(call, in_dims, out_dims, *options, *args, **kwargs), patterns)
    except _ChunksDiffer:
        pairs = list(zip(flat, spread_over(in_dims, spec) or (), strict=True))
    chunks = [itertools.repeat(x) if dim is None else x.split(options[1], dim) for x, dim in pairs]
    results = [
        flatten(_vmap(stock, func, in_dims, out_dims, options[0], None, *unflatten(chunk, spec), **kwargs))
        for chunk in zip(*chunks, strict=False)
    ]
    return unflatten(
        list(map(torch.cat, zip(*(result for result, _ in results), strict=True))), results[0][1]
    )


def _out_dims(out_dims: Any, spec: Any) -> list[Any]:
    dims = spread_over(out_dims[0] if spec.is_leaf() and isinstance(out_dims, tuple) else out_dims, spec)
    if dims is None:
        raise ValueError(f"vmap: out_dims {out_dims} does not fit the results")
    return dims


def _unless_compiling(stock: Function, ours: Function) -> Function:
    """Dynamo still traces the stock function."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs) if torch.compiler.is_compiling() else ours(stock, *args, **kwargs)

    return call


def install() -> None:
    ours: dict[str, Function] = {"grad_and_value_impl": _grad, "vjp_with_argnums": _vjp, "vmap_impl": _vmap}
    for feature in (GRAD, VJP, VMAP):
        patch(feature, functools.partial(wrapping, feature, _unless_compiling, **ours))
