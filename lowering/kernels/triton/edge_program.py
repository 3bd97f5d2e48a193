"""edge_program in Triton. Long rows are cut into pieces, as for segment_reduce, and there are no atomics."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.triton.edge_source import PARAMETERS, Source
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, cdiv, launch
from sparse_dispatch.lowering.kernels.triton.pointwise import epilogue_function, jit_from_source, vectors_in
from sparse_dispatch.lowering.kernels.triton.schedule import has_pieces, new_partials, read_record


@functools.cache
def _kernel(program: Program, widths: tuple[int, ...]) -> tuple[Any, Source]:
    source = Source(program, widths)
    return jit_from_source("edge_program_kernel", PARAMETERS, source.body(), read_record=read_record), source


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
    (kernel, source), last = _kernel(program, widths), len(program.results) - 1

    def run(spans: tuple[Any, int, int], grouping: Any, indices: Any, partials: Any, is_final: bool) -> None:
        launch(
            kernel,
            outputs[0].device,
            cdiv(spans[2], source.rows // source.lanes) * source.column_tiles * heads,
            *(*spans, *grouping, heads, tuple(indices), tuple(operands), partials),
            *(
                tuple(outputs[:last]),
                tuple(outputs[last:]),
                tuple(extras),
                tuple(x.stride(0) for x in extras),
            ),
            EPILOGUE=epilogue_function(epilogue, vectors_in(extras)),
            ACC=ACCUMULATORS[acc],
            IS_FINAL=is_final,
            enable_fp_fusion=False,  # which would round a step otherwise in one program than in another
        )

    if program.is_map:
        return run((None, 0, outputs[0].size(0)), (None, None), [axis.ids for axis in axes], None, True)
    row, partials = axes[0], None
    indices = [row.grouping.offsets, *map(row.grouped_ids, axes[1:])]  # the first is not read
    if has_pieces(pieces := row.piece_count):
        partials = tuple(new_partials(x, pieces, x.size(1), acc) for x in outputs[: last + 1])
        run((row.schedule, row.size, pieces), row.grouping, indices, partials, False)
    run((row.schedule, 0, row.size), row.grouping, indices, partials, True)
