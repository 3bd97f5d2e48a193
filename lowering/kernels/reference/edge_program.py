"""edge_program in plain torch."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY
from sparse_dispatch.lowering.ir.epilogue import evaluate
from sparse_dispatch.lowering.ir.program import WHOLE, Argument, Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.chunks import chunks

_EXTREMES = {"max": "amax", "peak": "amax", "min": "amin"}


def edge_program(
    program: Program,
    axes: Sequence[Axis],
    heads: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    epilogue: Program,
    extras: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    rows, device = len(outputs[0]), outputs[0].device
    nnz = rows if program.is_map else axes[0].nnz
    unit = torch.empty((1, 1, 1), dtype=acc, device=device)

    def read(chunk: slice, name: str) -> Tensor:
        operand, place, headed = program.reads[name]
        x = operands[operand].view(-1, heads if headed else 1, widths[operand])
        return x if place == WHOLE else x[chunk if place == ENTRY else axes[AXES.index(place)].ids[chunk]]

    def in_chunks(wanted: Argument) -> Iterator[tuple[slice, Tensor]]:
        """The value, as entries x heads x width."""
        for chunk in chunks(nnz, heads * max(widths, default=1)):
            [value] = program.evaluate([wanted], functools.partial(read, chunk), unit)
            yield chunk, value.expand(len(range(nnz)[chunk]), -1, -1)

    def reduced(kind: str, term: Argument, constant: float, shape: tuple[int, int, int]) -> Tensor:
        if kind == "each":
            return torch.cat([value for _, value in in_chunks(term)])
        ids, counts = axes[0].ids.long(), axes[0].grouping.offsets.diff().view(-1, 1, 1)
        start = {"amax": -torch.inf, "amin": torch.inf}.get(_EXTREMES.get(kind, ""), 0)
        result = torch.full(shape, start, dtype=acc, device=device)
        scores = in_chunks(program.score or 0.0)
        for chunk, value in in_chunks(term):
            if kind in ("total", "weighted"):
                weight = (next(scores)[1] - results[0][ids[chunk]]).exp()
                value = weight if kind == "total" else weight * value
            index = ids[chunk].view(-1, 1, 1).expand_as(value)
            result.scatter_reduce_(0, index, value, _EXTREMES.get(kind, "sum"))
        if kind in ("mean", "weighted"):
            result /= counts if kind == "mean" else results[1] + constant
        return result.where(counts > 0, constant if kind in _EXTREMES else 0)

    results: list[Tensor] = []
    for (kind, (term, *constant)), shape in zip(
        program.results, program.result_shapes(program.shapes(widths)), strict=True
    ):
        sizes = rows, heads if shape.headed else 1, shape.width
        results.append(reduced(kind, term, float(constant[0]) if constant else 0, sizes))
    *others, last = (result.flatten(1) for result in results)
    for output, result in zip(outputs, [*others, *evaluate(epilogue, last, extras)], strict=True):
        output.copy_(result)
