"""Lookups in one table or many, as one call with its derivative."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparse_dispatch._embeddings.gradients import gradient_of_table, gradient_of_weights, may_skip, terms_of
from sparse_dispatch._embeddings.token import Site, deposit
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.features import ROWS, Feature, Output, Place, Plan, arrange, parse
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.kernels.spans import PaddedTerms
from sparse_dispatch.lowering.primitives import look_up as primitive
from sparse_dispatch.lowering.primitives.library import can_skip_operators, needs_autograd
from sparse_dispatch.lowering.torch_internals import Function, is_lazy


class Request(NamedTuple):
    """The arguments of one lookup, with their shapes and dtypes checked."""

    table: Tensor
    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    options: tuple[Any, ...]  # the remaining fields of a Feature
    bags: Sequence[int]  # the shape of the result, but for its width


class Join(NamedTuple):
    """An Output whose pieces are the numbers of requests, or ~those of other tensors."""

    dim: int
    pieces: Sequence[int]
    shape: Sequence[int] | None  # None stands for that of its one request


def _run(tensors: Sequence[Tensor], text: str, keeps: bool) -> list[Tensor]:
    return (primitive.look_up if can_skip_operators(*tensors) else primitive.OPERATOR)(tensors, text, keeps)


def _shaped(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) == 2 and all(type(n) is int for n in (*shape, *matrix.shape)) and matrix.shape == shape:
        return matrix
    return matrix.view(shape).detach()  # a view could not be changed in place


class _Call(NamedTuple):
    text: str
    shapes: Sequence[Sequence[int]]
    site: Site | None


class _Lookup(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, token: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.plan, count = call, (plan := parse(call.text)), len(call.shapes)
        ctx.places, results = arrange(plan, tensors)[1], _run(tensors, call.text, True)
        ctx.tables = [(tensors[f.table].size(0), tensors[f.table].dtype) for f in plan.features]
        ctx.learned = [f for f in plan.features if f.weights is not None and tensors[f.weights].requires_grad]
        learning = [tensors[at] for f in ctx.learned for at in (f.table, f.weights)]
        ctx.save_for_backward(token, *learning, *results[count:])
        ctx.set_materialize_grads(False)
        return tuple(map(_shaped, results, call.shapes))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (text, _, site), plan, places, needed = ctx.call, ctx.plan, ctx.places, ctx.needs_input_grad[2:]
        token, *saved = ctx.saved_tensors
        learning, kept = saved[: 2 * len(ctx.learned)], saved[2 * len(ctx.learned) :]
        saved_at = dict(zip((at for f in ctx.learned for at in (f.table, f.weights)), learning, strict=True))
        matrices = [_as_matrix(*pair, places) for pair in zip(grads, plan.outputs, strict=True)]
        results, first = primitive.results_of([*matrices, *kept], text), 0
        found: list[Any] = [None] * len(needed)
        for number, feature in enumerate(plan.features):
            place, weights = places[number], saved_at.get(feature.weights)
            takes_terms = needed[feature.table] and (site is None or site.slots[number] < 0)
            if matrices[place.output] is not None and (takes_terms or weights is not None):
                grad = matrices[0] if len(places) == 1 else place.within(matrices)
                terms = terms_of(feature, number, place, first, results, grad, weights)
                if weights is not None:
                    found[feature.weights] = gradient_of_weights(
                        terms, saved_at[feature.table], weights.dtype
                    )
                if takes_terms:
                    gradient, before = gradient_of_table(terms, *ctx.tables[number]), found[feature.table]
                    found[feature.table] = gradient if before is None else before + gradient
            first = first + place.nnz
        for piece, place in places.items():
            if piece < 0 and needed[~piece] and matrices[place.output] is not None:
                found[~piece] = place.within(matrices)
        if site is None or all(x is None for x in matrices):
            return None, None, *found
        sizes = [size for number in range(len(plan.features)) for size in places[number]]
        return None, deposit(token, site.number, text, list(site.slots), sizes, matrices, kept), *found


def _as_matrix(grad: Tensor | None, output: Output, places: dict[int, Place]) -> Any:
    if grad is None:
        return None
    last = places[output.pieces[-1]]
    return grad.reshape(last.row + last.bags, last.column + last.width)


class _PlainLookup(Function):
    """The usual eager _Lookup, in half the time: one feature, whose table alone is learned."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, others: list[Tensor], text: str, bags: Sequence[int]) -> Tensor:
        matrix, *kept = primitive.look_up([table, *others], text, True)
        ctx.save_for_backward(*kept)
        ctx.known = text, matrix.shape, table.shape[0], table.dtype
        ctx.set_materialize_grads(False)
        return matrix if len(bags) == 1 else matrix.view(*bags, matrix.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (text, shape, rows, dtype), (entries, *scales) = ctx.known, ctx.saved_tensors
        feature, (ids, sources) = parse(text).features[0], entries.unbind()
        kind = PaddedTerms if may_skip(feature, shape[0]) else Terms
        x = grad if grad.dim() == 2 else grad.reshape(shape)
        terms = kind(ids, None if feature.mode == ROWS else sources, scales[0] if scales else None, x)
        return gradient_of_table(terms, rows, dtype), None, None, None


def _apply(tensors: Sequence[Tensor], call: _Call) -> tuple[Tensor, ...]:
    token = call.site and call.site.token
    if needs_autograd(token, *tensors):
        return _Lookup.apply(call, token, *tensors)  # type: ignore[no-any-return]
    return tuple(map(_shaped, _run(tensors, call.text, False), call.shapes))


@functools.cache
def _plan_of_one(has_offsets: bool, has_weights: bool, options: tuple[Any, ...]) -> str:
    feature = Feature(0, 1, 2 if has_offsets else None, 2 + has_offsets if has_weights else None, *options)
    return str(Plan((feature,), (Output(0, (0,)),)))


def _learns_only(table: Tensor, others: Sequence[Tensor]) -> bool:
    is_learned = type(table) is nn.Parameter and table.requires_grad and torch.is_grad_enabled()
    return is_learned and runs_cpp(table) and not is_lazy(table) and can_skip_operators(*others)


def look_up(request: Request, site: Site | None = None) -> Tensor:
    table, _, offsets, weights, options, bags = request
    text = _plan_of_one(offsets is not None, weights is not None, options)
    others, (mode, _, _, by_frequency) = [x for x in request[1:4] if x is not None], options
    if site is None and mode != "max" and not by_frequency and _learns_only(table, others):
        return _PlainLookup.apply_to_plain(table, others, text, bags)  # type: ignore[no-any-return]
    return _apply([table, *others], _Call(text, [(*bags, table.size(1))], site and Site(*site)))[0]


def look_up_together(
    requests: Sequence[Request], joins: Sequence[Join], others: Sequence[Tensor], site: Site | None = None
) -> tuple[Tensor, ...]:
    """One result for each join. The tables have one dtype and device, and so have the `others`."""
    tensors, positions = list[Tensor](), dict[int, int]()

    def listed(x: Tensor | None, may_share: bool = True) -> Any:
        if x is not None and not (may_share and id(x) in positions):
            positions[id(x)] = len(tensors)
            tensors.append(x)
        return None if x is None else positions[id(x)]

    features = [Feature(*map(listed, x[:3]), listed(x.weights, False), *x.options) for x in requests]  # type: ignore[call-arg]
    outputs, shapes = [], []
    for dim, pieces, shape in joins:
        first = requests[next(piece for piece in pieces if piece >= 0)]
        count = math.prod(first.bags)
        pieces = [n if n >= 0 else ~listed(others[~n].reshape(count, -1), False) for n in pieces]
        outputs.append(Output(dim, tuple(pieces)))
        shapes.append((*first.bags, first.table.size(1)) if shape is None else tuple(shape))
    return _apply(tensors, _Call(str(Plan(tuple(features), tuple(outputs))), shapes, site and Site(*site)))
