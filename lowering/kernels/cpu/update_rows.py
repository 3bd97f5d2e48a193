"""The launcher of csrc/update_rows.h."""

import array
import functools
import struct
from collections.abc import Sequence

import torch

from sparse_dispatch.lowering.errors import IndexRangeError
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import BLOCK, address_of, declarations, dtype_of, tile_for
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, rule_struct
from sparse_dispatch.lowering.kernels.indices import DIGIT_BITS
from sparse_dispatch.lowering.kernels.reference import update_rows as reference
from sparse_dispatch.lowering.updates import Rule, Update, program_of

_TASKS_PER_THREAD = 16  # as in runtime.h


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
    weight, x = inputs
    lanes, vectors = tile or tile_for(1024, acc)
    config = declarations(
        **dict.fromkeys(("Offset", "Index", "Key", "Position"), torch.int64),
        Order=weight and torch.int64,
        Weight=weight,
        Input=x,
        Acc=acc,
        kLanes=lanes,
        kVectors=vectors,
        kBlock=BLOCK,
        kDigitBits=DIGIT_BITS,
        kGrouped=tile is not None,
    )
    config += rule_struct(program_of(rule, len(tables), scalars), tables, scalars, stochastic)
    return build("update_rows", config, fields=3, returns=True)


def _too_big_to_sort(update: Update) -> bool:
    return update.tables[0].size(0).bit_length() + update.terms.nnz.bit_length() > 64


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
    if kernel is None or any(map(_too_big_to_sort, updates)):
        return reference.update_rows(rule, updates, acc)
    threads, packed, workspaces = torch.get_num_threads(), array.array("q"), []
    for terms, tables, scalars, seed in updates:
        nnz, (rows, width), scratch, buffers = terms.nnz, tables[0].shape, None, None
        if terms.ids is not None:
            scratch = terms.ids.new_empty(4 * nnz + 1 + (threads << DIGIT_BITS))
            buffers = x.new_empty((nnz // BLOCK + _TASKS_PER_THREAD * threads, width), dtype=acc)
            workspaces.append((scratch, buffers))
        packed.extend(map(address_of, (*terms, scratch, buffers)))
        packed.extend((terms.x.stride(0), terms.x.size(0), rows, nnz, width))
        packed.extend(field for t in tables for field in (t.data_ptr(), t.stride(0)))
        packed.frombytes(struct.pack(f"{len(scalars)}dqq", *scalars, seed or 0, width))
    if not kernel(packed.buffer_info()[0], len(updates), threads):
        for update in updates:
            reference.check_terms(update)
        raise IndexRangeError("update_rows: the indices changed while they were being read")
