"""update_rows: groups terms by row, sums them, and updates each distinct row once, in many tables."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from sparse_dispatch.lowering.cost.formula import SORT_PASSES, Cost, size_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.program import Program, Step
from sparse_dispatch.lowering.ir.updates import PreparedUpdate, Rule, Scalar, Update, program_of
from sparse_dispatch.lowering.kernels.select import REFERENCE, Kernels, kernels_for
from sparse_dispatch.lowering.primitives.matrix import as_terms
from sparse_dispatch.lowering.torch_internals import has_plain_storage, profiled_as


def _checked(update: Update) -> Update:
    """With the strides that the kernels need."""
    terms, (table, *states) = as_terms("update_rows", update.terms), update.tables
    x, (rows, width) = terms.x, table.shape
    if (
        x.shape != (rows if terms.ids is None else x.size(0), width)
        or any(state.shape not in ((rows, width), (rows,)) for state in states)
        or any(t.dim() == 2 and width > 1 and t.stride(1) != 1 for t in update.tables)
        or any(t.device != table.device for t in (x, *states))
    ):
        described = ", ".join(f"{tuple(t.shape)} on {t.device}" for t in (x, *states))
        raise OperandError(f"update_rows: a {rows} x {width} table on {table.device} cannot take {described}")
    return update._replace(terms=terms)


def kind_of(update: Update) -> Hashable:
    """Equal for updates that can share a kernel."""
    ids, _, weights, x = update.terms
    tensors = [(t.dtype, t.dim()) for t in (x, *update.tables)]
    width = None if ids is None else x.size(1)
    options: tuple[Any, ...] = getattr(weights, "dtype", None), update.seed is None, id(update.skip)
    options += tuple(isinstance(scalar, torch.Tensor) for scalar in update.scalars)
    return x.device, width, _is_plain(update), *options, *tensors


def kind_of_tables(update: Update) -> Hashable:
    """Equal for updates of rows that can be in one SpanUpdates."""
    return update.tables[0].device, _is_plain(update), *((t.dtype, t.dim()) for t in update.tables)


def _is_plain(update: Update) -> bool:
    return all(t is None or has_plain_storage(t) for t in (*update.terms, *update.tables))


def _kernels_and_accumulator(update: Update) -> tuple[Kernels, torch.dtype]:
    x, table = update.terms.x, update.tables[0]
    kernels = kernels_for(x.device, (x.dtype, table.dtype)) if _is_plain(update) else REFERENCE
    return kernels, accumulation_dtype(x.dtype, table.dtype)


def update_rows(rule: Rule, updates: Sequence[Update]) -> None:
    """Knows nothing of autograd, but counts as a write. Tables that can share a kernel share its launch."""
    batches: dict[Hashable, list[Update]] = defaultdict(list)
    for update in map(_checked, updates):
        if update.terms.nnz and update.tables[0].numel():
            batches[kind_of(update)].append(update)
    for batch in batches.values():
        kernels, acc = _kernels_and_accumulator(batch[0])
        with profiled_as("sparse_dispatch::update_rows"):
            kernels.update_rows(rule, batch, acc)
        torch.autograd.graph.increment_version([t for update in batch for t in update.tables])


def prepare_update(rule: Rule, updates: Sequence[Update]) -> PreparedUpdate | None:
    """For dense updates of one kind and with no seed, which `update_rows` took. The call checks nothing."""
    kernels, acc = _kernels_and_accumulator(updates[0])
    return None if kernels is REFERENCE else kernels.prepare_update(rule, updates, acc)


def takes_spans(update: Update) -> bool:
    """Whether its kernels have `update_spans`, which checks the terms but not the tables."""
    return _kernels_and_accumulator(update)[0] is not REFERENCE


def _needed_steps(program: Program, scalars: Sequence[Scalar]) -> dict[str, Step]:
    """Without the terms that a scalar of 0 removes, and the products by 1."""
    same: dict[Any, Any] = {f"s{i}": value for i, value in enumerate(scalars) if value in (0, 1)}
    steps = {}
    for name, (operation, arguments) in program.steps.items():
        values = [same.get(a, a) for a in arguments]
        neutral = {"mul": 1, "add": 0}.get(operation)
        if operation == "mul" and 0 in values:
            same[name] = 0
        elif neutral in values:
            same[name] = values[values[0] == neutral]
        else:
            steps[name] = Step(operation, tuple(values))
    return steps


def _flops_of_row(rule: Rule, update: Update, width: Any) -> Any:
    """A mean takes a pass of its own over the row, and the second pass computes again what both need."""
    program = program_of(rule, len(update.tables), len(update.scalars))
    steps = _needed_steps(program, update.scalars)
    wide = {"acc", *(f"x{i}" for i, table in enumerate(update.tables) if len(table.shape) == 2)}
    for name, (operation, arguments) in steps.items():
        if operation != "row_mean" and not wide.isdisjoint(arguments):
            wide.add(name)

    def flops(needed: set[Any]) -> Any:
        for name, (operation, arguments) in reversed(steps.items()):
            if name in needed and operation != "row_mean":
                needed.update(arguments)
        return sum(width if name in wide else 1 for name in steps if name in needed)

    means = [step.arguments[0] for step in steps.values() if step.operation == "row_mean"]
    read = {a for step in steps.values() for a in step.arguments}
    return flops({*program.terms, *(set(steps) - read)}) + sum(width + flops({mean}) for mean in means)


def update_cost(rule: Rule, update: Update, distinct: Any) -> Cost:
    """Of one table with `distinct` touched rows; see Note [Cost formulas]. Only repeated rows need adding."""
    (ids, sources, weights, x), width = update.terms, update.tables[0].shape[1]
    nnz = distinct if ids is None else ids.shape[0]
    summing = (nnz - distinct + (0 if weights is None else nnz)) * width
    written = distinct * sum(math.prod(table.shape[1:]) * table.itemsize for table in update.tables)
    read = written + nnz * width * x.itemsize + size_of(ids, sources, weights)
    cost = Cost(
        summing + distinct * _flops_of_row(rule, update, width), read, written, size_of(update.tables[0])
    )
    if ids is None:
        return cost
    lookups = (SORT_PASSES + 1) * nnz + distinct * len(update.tables)
    return cost._replace(lookups=lookups, gathered=written, footprint=size_of(update.tables), tables=1)
