"""The launcher of csrc/update_rows.h."""

import array
import functools
import struct
from collections.abc import Sequence

import torch

from sparse_dispatch.lowering.errors import IndexRangeError
from sparse_dispatch.lowering.ir.updates import Rule, Update, program_of
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import declarations, dtype_of, tile_for
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, rule_struct
from sparse_dispatch.lowering.kernels.cpu.terms import can_be_sorted, terms_config, terms_fields
from sparse_dispatch.lowering.kernels.reference import update_rows as reference


@functools.cache
def _kernel(
    rule: Rule,
    inputs: tuple[torch.dtype | None, torch.dtype],
    acc: torch.dtype,
    tile: tuple[int, int] | None,
    tables: tuple[Operand, ...],
    scalars: int,
    stochastic: bool,
) -> Kernel | None:
    config = terms_config(*inputs, acc, tile or tile_for(1024, acc)) + declarations(kGrouped=tile is not None)
    config += rule_struct(program_of(rule, len(tables), scalars), tables, scalars, stochastic)
    return build("update_rows", config, fields=3, returns=True)


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    (ids, _, weights, x), tables, scalars, seed = updates[0]
    kernel = _kernel(
        rule,
        (dtype_of(weights), x.dtype),
        acc,
        None if ids is None else tile_for(x.size(1), acc),
        tuple(Operand(t.dtype, t.dim() == 2) for t in tables),
        len(scalars),
        seed is not None,
    )
    if kernel is None or not all(can_be_sorted(u.terms, u.tables[0].size(0)) for u in updates):
        return reference.update_rows(rule, updates, acc)
    threads, packed, workspaces = torch.get_num_threads(), array.array("q"), []
    for terms, tables, scalars, seed in updates:
        fields, workspace = terms_fields(terms, tables[0].size(0), acc, threads)
        workspaces.append(workspace)
        packed.extend(fields)
        packed.extend(field for t in tables for field in (t.data_ptr(), t.stride(0)))
        packed.frombytes(struct.pack(f"{len(scalars)}dqq", *scalars, seed or 0, terms.x.size(1)))
    if not kernel(packed.buffer_info()[0], len(updates), threads):
        for update in updates:
            reference.check_terms(update)
        raise IndexRangeError("update_rows: the indices changed while they were being read")
