"""edge_tiles in Triton, which accumulates in float32."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.program import Program
from sparse_dispatch.lowering.kernels.reference import edge_tiles as reference
from sparse_dispatch.lowering.kernels.triton.launch import cdiv, launch
from sparse_dispatch.lowering.kernels.triton.pointwise import jit_from_source
from sparse_dispatch.lowering.kernels.triton.tile_source import SPAN, Source, picked

_CLEARED = 1024  # numbers of each output, by one program
_MOST_REGISTERS = 255  # the gradients of weights stay in them


@triton.jit
def clear_kernel(outputs: tl.tuple, sizes: tl.tuple, MAXIMA: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """The bits of MAXIMA say which outputs are those."""
    k = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for n in tl.static_range(len(outputs)):
        tl.store(outputs[n] + k, float("-inf") if (MAXIMA >> n) & 1 else 0.0, k < sizes[n])


@functools.cache
def _kernel(program: Program, widths: tuple[int, ...], indices: int) -> Any:
    body = Source(program, widths).body(indices)
    return jit_from_source("edge_tiles_kernel", "nnz, indices, operands, outputs", body, picked=picked)


def edge_tiles(
    program: Program,
    ids: Sequence[Tensor],
    nnz: int,
    operands: Sequence[Tensor],
    widths: tuple[int, ...],
    acc: torch.dtype,
    outputs: Sequence[Tensor],
) -> None:
    if acc != torch.float32:  # which the passes never ask for
        return reference.edge_tiles(program, ids, nnz, operands, widths, acc, outputs)
    device, pairs = outputs[0].device, zip(program.results, outputs, strict=True)
    if reduced := [(x, kind.startswith("max")) for (kind, _), x in pairs if kind != "each"]:
        sizes = tuple(x.numel() for x, _ in reduced)
        maxima = sum(is_max << n for n, (_, is_max) in enumerate(reduced))
        programs = cdiv(functools.reduce(torch.sym_max, sizes), _CLEARED)
        launch(
            clear_kernel, device, programs, tuple(x for x, _ in reduced), sizes, MAXIMA=maxima, BLOCK=_CLEARED
        )
    launch(
        _kernel(program, widths, len(ids)),
        device,
        cdiv(nnz, SPAN),
        *(nnz, tuple(ids), tuple(operands), tuple(outputs)),
        maxnreg=_MOST_REGISTERS,
        enable_fp_fusion=False,  # which would round a step otherwise in one program than in another
    )
