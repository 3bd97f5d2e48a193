"""edge_tiles in plain torch."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY, OUTER, SCATTERS, SUM_ALL
from sparse_dispatch.lowering.ir.program import WHOLE, Program
from sparse_dispatch.lowering.kernels.reference.chunks import chunks


def edge_tiles(
    program: Program,
    ids: Sequence[Tensor],
    nnz: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    outputs: Sequence[Tensor],
) -> None:
    unit = outputs[0].new_empty((1, 1), dtype=acc)
    wanted = [term for _, terms in program.results for term in terms]

    def read(chunk: slice, name: str) -> Tensor:
        operand, place, _ = program.reads[name]
        rows = slice(1) if place == WHOLE else chunk if place == ENTRY else ids[AXES.index(place)][chunk]
        return operands[operand].view(-1, widths[operand])[rows]

    for (kind, _), output in zip(program.results, outputs, strict=True):
        output.fill_(-torch.inf if kind.startswith("max") else 0)
    for chunk in chunks(nnz, sum(shape.width for shape in program.shapes(widths).values())):
        values = dict(
            zip(wanted, program.evaluate(wanted, functools.partial(read, chunk), unit), strict=True)
        )
        for (kind, terms), output in zip(program.results, outputs, strict=True):
            a, *others = (values[term].expand(len(range(nnz)[chunk]), -1) for term in terms)
            if kind in SCATTERS:
                how, axis = SCATTERS[kind]
                index = ids[axis][chunk].long()[:, None].expand_as(a)
                output.scatter_reduce_(0, index, a, "amax" if how == "max" else how)
            elif kind == OUTER:
                output.addmm_(a.T, others[0])
            elif kind == SUM_ALL:
                output += a.sum(0)
            else:
                output[chunk] = a
