"""update_rows in Triton: the kernel of segment_reduce, with the update as its epilogue."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from sparse_dispatch.lowering.axis import Axis
from sparse_dispatch.lowering.kernels.reference.update_rows import check_terms
from sparse_dispatch.lowering.kernels.triton.pointwise import jit_from_body, steps_source
from sparse_dispatch.lowering.kernels.triton.segment_reduce import sum_segments
from sparse_dispatch.lowering.updates import Rule, Update, needs_whole_rows, program_of


@triton.jit
def round_stochastically(
    v: tl.tensor, seed: tl.tensor, position: tl.tensor, BFLOAT: tl.constexpr
) -> tl.tensor:
    """As csrc/stochastic.h."""
    v = v.to(tl.float32)
    noise = tl.randint(seed, position).to(tl.uint32, bitcast=True)
    dropped: tl.constexpr = 16 if BFLOAT else 13
    shift = tl.where(tl.abs(v) < (0.0 if BFLOAT else 2.0**-14), 2.0**-14, 0.0)
    bits = (tl.abs(v) + shift).to(tl.uint32, bitcast=True) + (noise >> (32 - dropped))
    rounded = (bits >> dropped << dropped).to(tl.float32, bitcast=True) - shift
    return tl.where(v != v, v, tl.where(v < 0, -rounded, rounded))


@functools.cache
def _epilogue(
    rule: Rule, varies_in_row: tuple[bool, ...], scalars: int, grouped: bool, stochastic: bool
) -> Any:
    """Its operands are the scalars, ending with the seed, and the distinct ids. It writes the tables."""
    program = program_of(rule, len(varies_in_row), scalars)
    body = ["first = mask & (column == 0)"]
    if grouped:
        body.append("row = tl.load(operands[1] + row)")
    body += [f"s{i} = tl.load(operands[0] + {i}).to(acc.dtype)" for i in range(scalars)]
    places = [
        (f"outputs[{i}] + row * strides[{i}] + column * {varies:d}", "mask" if varies else "first")
        for i, varies in enumerate(varies_in_row)
    ]
    for i, ((address, mask), varies) in enumerate(zip(places, varies_in_row, strict=True)):
        # The one lane that will store a row's number loads it, so no other can read it after the store.
        value = f"tl.load({address}, {mask}, other=0).to(acc.dtype)"
        body.append(f"x{i} = {value if varies else f'tl.sum({value}, 1, keep_dims=True)'}")
    body += steps_source(program)
    for i, ((address, mask), result) in enumerate(zip(places, program.results, strict=True)):
        dtype = f"outputs[{i}].dtype.element_ty"
        if stochastic and i == 0:
            seed = f"tl.load(operands[0] + {scalars}).to(tl.int64)"
            result = f"round_stochastically({result}, {seed}, row * width + column, {dtype} == tl.bfloat16)"
        body.append(f"tl.store({address}, {result}.to({dtype}), {mask})")
    return jit_from_body(body, round_stochastically=round_stochastically)


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    for update in updates:
        check_terms(update)
    for terms, tables, scalars, seed in updates:
        nnz, device = terms.nnz, terms.x.device
        operands = [torch.tensor([*scalars, seed or 0], dtype=torch.float64, device=device)]
        row = Axis(None, nnz, nnz, device)
        if terms.ids is not None:
            distinct, groups = terms.ids.unique(return_inverse=True)
            row, operands = Axis(groups, len(distinct), nnz, device), [*operands, distinct]
        varies_in_row = tuple(t.dim() == 2 for t in tables)
        sum_segments(
            row,
            Axis(terms.sources, len(terms.x), nnz, device),
            terms.weights,
            terms.x,
            acc,
            _epilogue(rule, varies_in_row, len(scalars), terms.ids is not None, seed is not None),
            (tuple(operands), tuple(t.stride(0) for t in tables), tuple(tables)),
            whole_rows=needs_whole_rows(program_of(rule, len(tables), len(scalars))),
        )
