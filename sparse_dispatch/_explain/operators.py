"""The name and the cost of one call of an operator, and how to make that call on the meta device."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._embeddings import token
from sparse_dispatch._explain import dynamo
from sparse_dispatch._explain.records import EAGER
from sparse_dispatch.lowering.cost import dense
from sparse_dispatch.lowering.cost.formula import FORMULAS, Cost, Spec, expected_distinct, size_of
from sparse_dispatch.lowering.ir import edge_program, epilogue
from sparse_dispatch.lowering.ir.program import Step
from sparse_dispatch.lowering.kernels import features
from sparse_dispatch.lowering.torch_internals import leaves, map_instances

# For each of ours with a size that depends on the data: its name, and a guess for meta tensors.
_COUNTS: dict[str, tuple[str, Callable[..., int]]] = {
    "group": ("distinct", lambda ids, sizes: expected_distinct(len(ids[0]), math.prod(sizes))),
    "coalesce": ("distinct", lambda ids, sizes, *_: expected_distinct(len(ids[0]), math.prod(sizes))),
    "add_compressed": ("distinct", lambda indices, a, b, *_: len(a) + len(b)),
    "true_positions": ("nonzeros", lambda mask: mask.numel()),
    "match": ("matches", lambda left, right, sizes: min(len(left[0]), len(right[0]))),
    "take_segments": (
        "taken",
        lambda offsets, rows, x, _: len(x[0]) * len(rows) // max(len(offsets) - 1, 1),
    ),
    "sparse_product": (
        "product_nnz",
        lambda *a: expected_distinct(len(a[3]) * len(a[7]) // max(a[9], 1), a[8] * a[10]),
    ),
}
# The share of its input that a rank sends in a collective of torch's, by the number of ranks.
_SENT: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("allreduce", "all_reduce"), lambda ranks: 2 * (ranks - 1) / ranks),
    **dict.fromkeys(("allgather", "allgather_base", "all_gather_into_tensor"), lambda ranks: ranks - 1),
    **dict.fromkeys(
        (
            "alltoall",
            "alltoall_base",
            "all_to_all_single",
            "reduce_scatter",
            "reduce_scatter_base",
            "reduce_scatter_tensor",
        ),
        lambda ranks: (ranks - 1) / ranks,
    ),
    **dict.fromkeys(("broadcast", "send"), lambda ranks: 1),
}


_PLAIN_NAMES = {
    **dict.fromkeys(("convert_element_type", "to_copy"), "cast"),
    **dict.fromkeys(("inductor_random", "inductor_randint"), "random"),
    **dict.fromkeys(("inductor_seeds", "inductor_seed", "inductor_lookup_seed", "scalar_tensor"), ""),
    "inductor_force_stride_order": "clone",
    "prepare_softmax_online": "softmax",
    "constant_pad_nd": "pad",
}


def plain_names(operators: Iterable[Any]) -> list[str]:
    names = (dense.name_of(operator).strip("_") for operator in operators)
    return [*filter(None, (_PLAIN_NAMES.get(name, name) for name in names))]


def counted_by(operator: Any) -> str | None:
    if operator in FORMULAS:
        return _COUNTS.get(dense.name_of(operator), (None,))[0]
    return "nonzeros" if torch.Tag.dynamic_output_shape in getattr(operator, "tags", ()) else None


def call(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator in FORMULAS and any(isinstance(x, Tensor) and x.is_meta for x in leaves(args)):
        if operator is token.deposit:  # its token is real
            return token._deposit(*args)
        if count := _COUNTS.get(dense.name_of(operator)):
            return dynamo.run_on_meta(operator, args, kwargs, count[1](*args))
    return operator(*args, **kwargs)


def dense_cost(operator: Any, result: Any, args: Any, kwargs: Any) -> Cost:
    reads = dense.reads_of(operator, result, args, kwargs)
    return Cost(
        dense.flops_of(operator, result, args, kwargs),
        sum(size for _, size in reads),
        dense.written_by(operator, result, args),
        size_of([x for x, _ in reads if x.is_parameter]),
        lookups=dense.lookups_of(operator, result, args),
    )


def _collective_cost(name: str, result: Any, args: Any) -> Cost:
    """Of those that take an output, that comes first, and the input second."""
    sent = size_of([x for x in args[:2] if size_of(x) != 0][-1:])
    ranks = sympy.Integer(dynamo.ranks_of(args))
    return Cost(0, sent, size_of(result) or size_of(args[0]), bytes_sent=sent * _SENT[name](ranks))


def _of_dense_kernel(cost: Cost, result: Any, arguments: list[Any]) -> Cost:
    """It writes and reads every position of the matrix, and multiplies them all."""
    weights, x, rows = arguments[3:6]
    columns, width = x.shape
    spread, zeros = rows * columns * x.itemsize, rows * columns - weights.shape[0]
    flops = cost.flops + 2 * zeros * width
    return Cost(flops, size_of(arguments) + spread, size_of(result) + spread, cost.parameter_bytes)


_BIASES = {"block_linear": 5, "fused_block_linear": 5, "packed_linear": 3}  # their places


def _fused_into(name: str, arguments: list[Any]) -> list[str]:
    steps: list[Step] = []
    if name == "fused_segment_reduce":
        steps += epilogue.parse(arguments[6]).steps.values()
    elif name in ("packed_linear", "fused_block_linear"):
        steps += epilogue.parse(arguments[5 if name == "packed_linear" else 9]).steps.values()
    elif name == "look_up":
        plan = features.parse(arguments[1])
        joins = any(len(output.pieces) > 1 for output in plan.outputs)
        return [f"{len(plan.features)} lookups", *["cat"] * joins] if len(plan.features) > 1 else []
    elif name == "edge_program":
        program = edge_program.parse(arguments[0])
        steps += [*program.steps.values(), *program.results, *epilogue.parse(arguments[8]).steps.values()]
    elif name == "edge_tiles":
        program = edge_program.parse_tiles(arguments[0])
        steps += [
            *program.steps.values(),
            *(r._replace(operation=r[0].split("_")[0]) for r in program.results),
        ]
    words = {"peak": "softmax", "total": "softmax", "weighted": "sum", "sum_width": "dot", "each": ""}
    words |= {"product": "mm", "outer": "mm", "sum_groups": "sum", "repeat": ""}
    found = [words.get(step.operation, step.operation) for step in steps]
    has_bias = name in _BIASES and arguments[_BIASES[name]] is not None
    return [*["bias"] * has_bias, *filter(None, found)]


def _holds_sizes(kind: Any) -> bool:
    return kind.kind() == "SymIntType" or any(map(_holds_sizes, kind.containedTypes()))


def describe(
    operator: Any,
    args: Any,
    kwargs: Any,
    result: Any,
    spec: Callable[[Tensor], Spec],
    size: Callable[[int], Any],
    ran_densely: bool,
) -> tuple[str, list[str], Cost]:
    """Its name in a report, what is fused into it, and its cost."""
    name = dense.name_of(operator)
    is_native = any(map(is_sparse, leaves(args)))
    result, args, kwargs = map_instances(Tensor, spec, (result, args, kwargs))
    if operator in FORMULAS:
        arguments = [
            map_instances(int, size, x) if _holds_sizes(parameter.real_type) else x
            for parameter, x in dynamo.schema_arguments(operator, args, kwargs)
        ]
        label, cost = name.removeprefix("fused_"), FORMULAS[operator](result, *arguments)
        if ran_densely:
            label, cost = f"{label} (dense)", _of_dense_kernel(cost, result, arguments)
        return label, _fused_into(name, arguments), cost
    if "c10d" in operator.namespace and name.strip("_") in _SENT:
        return name.strip("_"), [], _collective_cost(name.strip("_"), result, args)
    name = "attention" if "scaled_dot_product" in name else name
    cost = dense_cost(operator, result, args, kwargs)
    if is_native:
        return f"{name} (stock sparse)", [], cost
    return (
        (EAGER, plain_names([operator]), cost) if dense.is_fused(operator) else (name.lstrip("_"), [], cost)
    )
