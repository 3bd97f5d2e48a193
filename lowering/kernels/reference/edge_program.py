"""edge_program in plain torch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY, SUM_WIDTH, WHOLE, EdgeProgram
from sparse_dispatch.lowering.ir.epilogue import OPERATIONS, Argument, Epilogue
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.reference.chunks import chunks

_EXTREMES = {"max": "amax", "peak": "amax", "min": "amin"}


def edge_program(
    program: EdgeProgram,
    axes: Sequence[Axis],
    heads: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    epilogue: Epilogue,
    extras: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    rows, device = len(outputs[0]), outputs[0].device
    nnz = rows if program.is_map else axes[0].nnz

    def in_chunks(wanted: Argument) -> Iterator[tuple[slice, Tensor]]:
        """The value, as entries x heads x width."""
        for chunk in chunks(nnz, heads * max(widths, default=1)):
            values: dict[Argument, Tensor] = {}

            def value(a: Argument, values: dict[Argument, Tensor] = values) -> Tensor:
                return values[a] if isinstance(a, str) else torch.full((1, 1, 1), a, dtype=acc, device=device)

            for name in program.needed_for([wanted]):
                if name in program.reads:
                    operand, place, headed = program.reads[name]
                    x = operands[operand].view(-1, heads if headed else 1, widths[operand])
                    x = (
                        x
                        if place == WHOLE
                        else x[chunk if place == ENTRY else axes[AXES.index(place)].ids[chunk]]
                    )
                else:
                    operation, arguments = program.steps[name]
                    inputs = [value(a) for a in arguments]
                    x = inputs[0].sum(2, True) if operation == SUM_WIDTH else OPERATIONS[operation](*inputs)
                values[name] = x.to(acc)
            yield chunk, value(wanted).expand(len(range(nnz)[chunk]), -1, -1)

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
    for output, result in zip(outputs, [*others, *epilogue.evaluate(last, extras)], strict=True):
        output.copy_(result)
