"""What follows backward: the all-reduce of the gradients, and the optimizer's step. Neither is run."""

import collections
import copy
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparse_dispatch import optim
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.table_gradient import concatenated, pending_of
from sparse_dispatch._explain import calibration, dynamo
from sparse_dispatch._explain.holdings import plain_parts
from sparse_dispatch._explain.recorder import Recorder
from sparse_dispatch._explain.records import Kernel
from sparse_dispatch._explain.symbols import identifier
from sparse_dispatch.distributed import _traffic
from sparse_dispatch.lowering.cost.choices import Choice
from sparse_dispatch.lowering.cost.formula import Cost, Spec, count_distinct, total
from sparse_dispatch.lowering.dtypes import accumulation_dtype, index_dtype
from sparse_dispatch.lowering.ir.updates import Terms, Update
from sparse_dispatch.lowering.primitives.update_rows import update_cost, update_rows
from sparse_dispatch.lowering.torch_internals import without_torch_function
from sparse_dispatch.optim._base import FusedOptimizer

# The stock optimizers that leave the rows without a gradient alone, and ours of the same arithmetic.
_TWINS: dict[type, Any] = {
    torch.optim.SGD: optim.SGD,
    torch.optim.Adagrad: optim.Adagrad,
    torch.optim.SparseAdam: optim.Adam,
}
_MOST_NAMED = 2


class Gradient(NamedTuple):
    """A parameter as a table, and its gradient as terms. A dense gradient has one for each row."""

    name: str
    parameter: Tensor
    table: Tensor
    terms: Terms
    rows: Any
    width: Any
    distinct: Any
    union: Any = None  # the rows that it has after an all-reduce


def gradient_of(recorder: Recorder, p: Tensor, grad: Tensor) -> Gradient:
    symbols, name = recorder.symbols, recorder.names.get(id(p), "parameter")
    with without_torch_function():
        values = plain_parts(p)[0].detach()
    if is_sparse(p) or not is_sparse(grad):
        dims, terms = min(values.dim(), 1), None
    elif pending := pending_of(grad):
        dims, terms = 1, concatenated(pending.parts, padded=True)
    else:
        grad = wrap_tensor(grad)
        pattern, stored = grad._pattern, grad._stored  # type: ignore[attr-defined]
        dims, ids = len(pattern.shape), ravel(pattern.coordinates(), pattern.shape)
        terms = Terms(ids, None, None, stored.reshape(len(ids), math.prod(stored.shape[1:])))
    table = values.reshape(math.prod(values.shape[:dims]), math.prod(values.shape[dims:]))
    rows, width = (math.prod(map(symbols.of, part)) for part in (values.shape[:dims], values.shape[dims:]))
    if terms is None or terms.ids is None:
        return Gradient(name, p, table, Terms(None, None, None, table), rows, width, rows)
    distinct = symbols.new(f"{identifier(name)}_distinct", count_distinct(table, terms.ids))
    return Gradient(name, p, table, terms, rows, width, distinct)


def all_reduces(recorder: Recorder, gradients: list[Gradient], ranks: int) -> Iterator[Kernel]:
    """Every rank is taken to touch as many rows as this one, drawn evenly. It sets each `union`."""
    symbols, dense, by_algorithm = recorder.symbols, [], collections.defaultdict(list)
    count = symbols.new("ranks", ranks)
    for position, g in enumerate(gradients):
        row_bytes = g.width * symbols.itemsize(g.table.dtype)
        if g.terms.ids is None:
            size = g.rows * row_bytes
            dense.append(Cost(g.rows * g.width, size, size, bytes_sent=2 * size * (count - 1) / count))
            continue
        entries, positions = symbols.evaluate(g.distinct), max(len(g.table), 1)
        union = round(_traffic.uniform_union(ranks, entries, positions))
        key_bytes = index_dtype(positions).itemsize
        sizes = _traffic.Sizes(
            count, g.distinct, symbols.new(f"{identifier(g.name)}_union", union), g.rows, row_bytes, key_bytes
        )
        gradients[position] = g._replace(union=sizes.union)
        numbers = _traffic.Sizes(*map(symbols.evaluate, sizes))
        sent = {name: float(n) for name, n in _traffic.bytes_by_algorithm(numbers).items()}
        read, written = count * g.distinct * row_bytes, sizes.union * row_bytes
        cost = Cost(
            (count * g.distinct - sizes.union) * g.width, read, written, 0, _traffic.bytes_sent(sizes)
        )
        by_algorithm[_traffic.choose(numbers)].append((g.name, cost, sent))
    remark = f"a round of messages counts as {_traffic.ROUND_BYTES >> 10} KiB more"
    for algorithm, tables in by_algorithm.items():
        for source, (costs, options) in _rows_for(tables):
            sent = {name: sum(x[name] for x in options) for name in options[0]}
            recorder.choices.append((source, Choice("all-reduce", algorithm, sent, "B sent", remark)))  # type: ignore[arg-type]
            yield Kernel("all-reduce", algorithm, source, [], total(costs))
    if dense:
        yield Kernel("all-reduce", "dense", _count(len(dense)), [], total(dense))


def _rows_for(tables: Sequence[tuple[Any, ...]]) -> Iterator[tuple[str, list[Any]]]:
    """A few have a row each, and more share one. Each starts with its name, and the rest comes as columns."""
    for together in [tables] if len(tables) > _MOST_NAMED else [[table] for table in tables]:
        names, *rest = zip(*together, strict=True)
        yield names[0] if len(names) == 1 else f"{len(names)} tables", rest


def _count(parameters: int) -> str:
    return f"{parameters} parameter{'s' * (parameters != 1)}"


def _median_seconds(device: torch.device, function: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats + 1):
        start = calibration.now(device)
        function()
        times.append(calibration.now(device) - start)
    return statistics.median(times[1:])


def _scratch(like: Tensor, shape: Sequence[int], dtype: torch.dtype, ids: Tensor | None) -> Tensor:
    """Only the rows that are touched take up memory, on the CPU."""
    x = like.new_empty(shape, dtype=dtype)
    return x.fill_(1) if ids is None else x.index_fill_(0, ids[ids >= 0], 1)


def _fused(recorder: Recorder, optimizer: Any, group: Any, g: Gradient, is_timed: bool) -> tuple[Cost, Any]:
    """A step after the first, when the state is there; and the rule and the update to time."""
    (rule, names), scalars = optimizer._rule(g.parameter, group), optimizer._scalars(group, 2.0, False)
    scalars = [-1.0 if group["maximize"] else 1.0, *map(float, scalars)]
    wide, dims = accumulation_dtype(g.table.dtype), 1 if optimizer._has_state_by_row(g.parameter) else 2
    kinds = [(2, g.table.dtype), *[(dims, wide)] * len(names)]
    specs: Any = [Spec((g.rows, g.width)[:n], recorder.symbols.itemsize(dtype)) for n, dtype in kinds]
    terms: Any = [x if x is None else recorder.symbols.spec(x) for x in g.terms]
    if g.union is not None:
        terms = [Spec((g.union,), terms[0].itemsize), None, None, Spec((g.union, g.width), specs[0].itemsize)]
    cost = update_cost(
        rule, Update(Terms(*terms), specs, scalars), g.distinct if g.union is None else g.union
    )
    if not is_timed or g.union is not None:
        return cost, None
    tables = [_scratch(g.table, g.table.shape[:n], dtype, g.terms.ids) for n, dtype in kinds]
    return cost, (rule, Update(g.terms, tables, scalars))


def _seconds_together(device: torch.device, works: Sequence[Any], repeats: int) -> float:
    """Each is seconds that are known, or what `_fused` gives to time."""
    by_rule = collections.defaultdict(list)
    for rule, update in (work for work in works if isinstance(work, tuple)):
        by_rule[rule].append(update)
    timed = [_median_seconds(device, functools.partial(update_rows, *x), repeats) for x in by_rule.items()]
    return sum(timed) + sum(work for work in works if isinstance(work, float))


def _stock(recorder: Recorder, optimizer: Any, group: Any, g: Gradient, repeats: int) -> tuple[Cost, float]:
    """A copy of it steps a stand-in for the parameter."""
    shape = plain_parts(g.parameter)[0].shape
    p = torch.ones(shape, dtype=g.table.dtype, device=g.table.device if repeats else "meta")
    p.grad, twin = torch.ones_like(p), copy.copy(optimizer)
    settings = {key: False for key in ("foreach", "fused", "capturable") if key in group and not repeats}
    twin.param_groups, twin.state = [{**group, **settings, "params": [p]}], collections.defaultdict(dict)
    if isinstance(twin, torch.optim.Adagrad):  # which makes its state in its constructor
        twin.state[p] = {"step": torch.zeros(()), "sum": torch.zeros_like(p)}
    step = dynamo.without_hooks(type(twin).step)
    step(twin)
    inner = Recorder(p.device)
    inner.symbols = recorder.symbols
    with dynamo.watching(inner):
        step(twin)
    cost = total([Cost(), *(kernel.symbolic for kernel in inner.kernels)])
    cost = cost._replace(parameter_bytes=g.rows * g.width * recorder.symbols.itemsize(p.dtype))
    return cost, _median_seconds(p.device, lambda: step(twin), repeats) if repeats else 0.0


def steps(
    recorder: Recorder, optimizer: Optimizer, gradients: Sequence[Gradient], repeats: int
) -> Iterator[Kernel]:
    """Rows for the tables, and one for all other parameters. With `repeats`, it times them on scratch."""
    name, by_parameter = type(optimizer).__name__, {id(g.parameter): g for g in gradients}
    is_fused, tables, dense = isinstance(optimizer, FusedOptimizer), list[Any](), list[Any]()
    for group in optimizer.param_groups:
        for g in (by_parameter[id(p)] for p in group["params"] if id(p) in by_parameter):
            twin = _TWINS.get(type(optimizer))
            if is_fused:
                cost, work = _fused(recorder, optimizer, group, g, repeats > 0)
            elif twin and g.terms.ids is not None and not group.get("weight_decay"):
                ours = twin([torch.zeros(0)])
                cost, work = _fused(recorder, ours, {**ours.defaults, **group}, g, False)
            else:
                cost, work = _stock(recorder, optimizer, group, g, repeats)
            (dense if g.terms.ids is None else tables).append((g.name, cost, work))
    fused = ["backward"] if is_fused and all(g.union is None for g in gradients) else []
    rows = [(source, fused, columns) for source, columns in _rows_for(tables)]
    rows += [(_count(len(dense)), [], list(zip(*dense, strict=True))[1:])] if dense else []
    for source, fused, (costs, works) in rows:
        seconds, calls = _seconds_together(recorder.device, works, repeats), 1 if is_fused else len(costs)
        yield Kernel("update", name, source, fused, total(costs), seconds=seconds or None, calls=calls)
