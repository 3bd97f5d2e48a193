"""edge_program in Triton. Long rows are cut into pieces, as for segment_reduce, and there are no atomics."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from sparse_dispatch.lowering.ir.edge_program import EdgeProgram
from sparse_dispatch.lowering.ir.epilogue import Epilogue
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.triton.edge_source import PARAMETERS, Source
from sparse_dispatch.lowering.kernels.triton.launch import ACCUMULATORS, launch
from sparse_dispatch.lowering.kernels.triton.pointwise import epilogue_function, jit_from_source
from sparse_dispatch.lowering.kernels.triton.schedule import schedule_of


@functools.cache
def _kernel(program: EdgeProgram, widths: tuple[int, ...]) -> tuple[Any, Source]:
    source = Source(program, widths)
    return jit_from_source("edge_program_kernel", PARAMETERS, source.body()), source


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
    (kernel, source), last = _kernel(program, widths), len(program.results) - 1

    def run(
        spans: Tensor | None, offsets: Any, order: Any, indices: Any, partials: Any, is_final: bool
    ) -> None:
        count = len(outputs[0] if spans is None else spans)
        launch(
            kernel,
            outputs[0].device,
            triton.cdiv(count, source.rows) * source.column_tiles * heads,
            *(spans, count, offsets, order, heads, tuple(indices), tuple(operands), partials),
            *(
                tuple(outputs[:last]),
                tuple(outputs[last:]),
                tuple(extras),
                tuple(x.stride(0) for x in extras),
            ),
            EPILOGUE=epilogue_function(epilogue, tuple(x.stride(1) == 1 for x in extras)),
            ACC=ACCUMULATORS[acc],
            IS_FINAL=is_final,
            enable_fp_fusion=False,  # which would round a step otherwise in one program than in another
        )

    if program.is_map:
        return run(None, None, None, [axis.ids for axis in axes], None, True)
    (offsets, order), (pieces, rows), partials = axes[0].grouping, schedule_of(axes[0]), None
    indices = [offsets, *map(axes[0].grouped_ids, axes[1:])]  # the first is not read
    if len(pieces):
        partials = tuple(x.new_empty((len(pieces), x.size(1)), dtype=acc) for x in outputs[: last + 1])
        owners = torch.searchsorted(offsets[1:-1], pieces[:, 1].to(offsets.dtype).contiguous(), right=True)
        run(pieces, owners, order, indices, partials, False)
    run(rows, offsets, order, indices, partials, True)
