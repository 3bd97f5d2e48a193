"""edge_tiles: gathers, small matrix products and scatters in one kernel; see Note [Tile programs].

It has no derivative: the compiler emits it after differentiation.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, count_arithmetic, size_of
from sparse_dispatch.lowering.ir.edge_program import ENTRY, OUTER, SCATTERS, SUM_ALL, parse_tiles
from sparse_dispatch.lowering.ir.operations import PRODUCT, REPEAT, SUM_GROUPS
from sparse_dispatch.lowering.ir.program import WHOLE, Program
from sparse_dispatch.lowering.kernels.select import kernels_on
from sparse_dispatch.lowering.primitives.edge_program import axes_of, check_operands, widths_of
from sparse_dispatch.lowering.primitives.library import define_on_pattern


@functools.lru_cache(maxsize=1024)
def _widths_of_values(program: Program, widths: tuple[int, ...]) -> dict[Any, int]:
    return {name: shape.width for name, shape in program.shapes(widths).items()}


def _new_outputs(
    program: Program,
    sizes: Sequence[int],
    nnz: int,
    operands: Sequence[Tensor],
    like: Tensor,
    dtypes: Sequence[str],
) -> list[Tensor]:
    widths = _widths_of_values(program, tuple(map(int, widths_of(program, 1, operands))))

    def rows(kind: str, term: Any) -> int:
        return (
            sizes[SCATTERS[kind][1]] if kind in SCATTERS else {SUM_ALL: 1, OUTER: widths[term]}.get(kind, nnz)
        )

    return [
        like.new_empty((rows(kind, terms[0]), widths[terms[-1]]), dtype=getattr(torch, dtype))
        for (kind, terms), dtype in zip(program.results, dtypes, strict=True)
    ]


def _on_the_device(indices: Sequence[Tensor], operands: Sequence[Tensor]) -> Tensor:
    """A number may come as a tensor on the CPU."""
    return next(x for x in (*indices, *operands) if x.dim())


def _implementation(
    text: str,
    indices: Sequence[Tensor],
    forms: Sequence[str],
    sizes: Sequence[int],
    nnz: int,
    operands: Sequence[Tensor],
    acc: torch.dtype,
    dtypes: Sequence[str],
) -> list[Tensor]:
    program, like, axes = (
        parse_tiles(text),
        _on_the_device(indices, operands),
        axes_of(indices, forms, sizes, nnz),
    )
    operands = [x.contiguous() if x.dim() else x.to(like.device) for x in operands]
    check_operands(program, axes, nnz, operands)
    outputs, widths = (
        _new_outputs(program, sizes, nnz, operands, like, dtypes),
        widths_of(program, 1, operands),
    )
    ids = [axis.ids for axis in axes]
    kernels_on(like.device).edge_tiles(program, ids, nnz, operands, tuple(map(int, widths)), acc, outputs)
    return outputs


def _fake(
    text: str, indices: Any, forms: Any, sizes: Any, nnz: int, operands: Any, *rest: Any
) -> list[Tensor]:
    return _new_outputs(parse_tiles(text), sizes, nnz, operands, _on_the_device(indices, operands), rest[-1])


OPERATOR = define_on_pattern(
    "edge_tiles(str program, Tensor[] indices, str[] forms, SymInt[] sizes, SymInt nnz, Tensor[] operands, "
    "ScalarType acc, str[] dtypes) -> Tensor[]",
    _implementation,
    _fake,
)


def _flops_of_entry(program: Program, widths: dict[Any, Any]) -> Any:
    flops = 0
    for name, step in program.steps.items():
        first = widths[step.arguments[0]]
        special = {PRODUCT: 2 * first * widths[name], SUM_GROUPS: first, REPEAT: 0}
        flops += special.get(step.operation, count_arithmetic([step]) * widths[name])
    for kind, terms in program.results:
        flops += {"each": 0, OUTER: 2 * widths[terms[0]]}.get(kind, 1) * widths[terms[-1]]
    return flops


@cost_of(OPERATOR)
def _cost(
    results: Any, text: str, indices: Any, forms: Any, sizes: Any, nnz: Any, operands: Any, *_: Any
) -> Cost:
    """A scatter fetches its row, as a gather does, and writes it back."""
    program = parse_tiles(text)
    widths = {name: shape.width for name, shape in program.shapes(widths_of(program, 1, operands)).items()}
    once = [operands[read.operand] for read in program.reads.values() if read.place in (ENTRY, WHOLE)]
    tables = [operands[read.operand] for read in program.reads.values() if read.place not in (ENTRY, WHOLE)]
    scattered = [x for x, (kind, _) in zip(results, program.results, strict=True) if kind in SCATTERS]

    def by_entry(matrices: Sequence[Any]) -> Any:
        return nnz * sum(math.prod(x.shape[1:]) * x.itemsize for x in matrices)

    return Cost(
        nnz * _flops_of_entry(program, widths),
        by_entry([*tables, *scattered]) + size_of(indices, once),
        by_entry(scattered) + size_of(results),
        lookups=nnz * (len(tables) + len(scattered)),
        gathered=by_entry([*tables, *scattered]),
        footprint=size_of(tables, scattered),
    )
