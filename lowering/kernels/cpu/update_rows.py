"""The launcher of csrc/update_rows.h."""

import array
import functools
import struct
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, cycle, repeat
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import IndexRangeError
from sparse_dispatch.lowering.ir.updates import (
    PreparedUpdate,
    Rule,
    Scalar,
    Terms,
    Update,
    ignores_zeros,
    program_of,
)
from sparse_dispatch.lowering.kernels.build import Kernel, build
from sparse_dispatch.lowering.kernels.cpu.config import declarations, dtype_of, tile_for
from sparse_dispatch.lowering.kernels.cpu.epilogue import Operand, rule_struct
from sparse_dispatch.lowering.kernels.cpu.terms import (
    can_be_sorted,
    terms_config,
    terms_fields,
    workspace_bytes,
)
from sparse_dispatch.lowering.kernels.reference import update_rows as reference
from sparse_dispatch.lowering.kernels.spans import Span, SpanColumns, SpanUpdates
from sparse_dispatch.lowering.torch_internals import empty_on_cpu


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
    program = program_of(rule, len(tables), scalars)
    config += rule_struct(program, tables, scalars, stochastic)
    cases = " || ".join(f"rule.scalar{i} == 0" for i in range(scalars) if ignores_zeros(program, i))
    finite = "".join(f" && __builtin_isfinite(Acc(rule.scalar{i}))" for i in range(scalars))
    config += f"static bool ignores_zeros(const Rule& rule) {{ return ({cases or 'false'}){finite}; }}"
    return build("update_rows", config, fields=3, returns=True)


def _kernel_for(rule: Rule, update: Update, acc: torch.dtype) -> Kernel | None:
    ids, _, weights, x = update.terms
    return _kernel(
        rule,
        (dtype_of(weights), x.dtype),
        acc,
        None if ids is None else tile_for(x.size(1), acc),
        tuple(Operand(t.dtype, t.dim() == 2) for t in update.tables),
        len(update.scalars),
        update.seed is not None,
    )


def _packed(
    updates: Sequence[Update], acc: torch.dtype, threads: int
) -> tuple["array.array[int]", list[Tensor]]:
    """The kernel's tables, and the workspace that they point to."""
    packed, workspaces = array.array("q"), []
    for terms, tables, scalars, seed, _ in updates:
        fields, workspace = terms_fields(terms, tables[0].size(0), acc, threads)
        workspaces += workspace
        packed.extend(fields)
        packed.extend(field for t in tables for field in (t.data_ptr(), t.stride(0)))
        packed.frombytes(struct.pack(f"{len(scalars)}dqq", *scalars, seed or 0, terms.x.size(1)))
    return packed, workspaces


def update_rows(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> None:
    kernel, threads = _kernel_for(rule, updates[0], acc), torch.get_num_threads()
    if kernel is None or not all(can_be_sorted(u.terms, u.tables[0].size(0)) for u in updates):
        return reference.update_rows(rule, updates, acc)
    packed, _workspaces = _packed(updates, acc, threads)
    if not kernel(packed.buffer_info()[0], len(updates), threads):
        for update in updates:
            reference.check_terms(update)
        raise IndexRangeError("update_rows: the indices changed while they were being read")


def prepare_update(rule: Rule, updates: Sequence[Update], acc: torch.dtype) -> PreparedUpdate | None:
    if (kernel := _kernel_for(rule, updates[0], acc)) is None:
        return None
    template, count = _packed(updates, acc, 1)[0], len(updates)
    size, scalar_count = len(template) // count, len(updates[0].scalars)
    first_scalar = size - 2 - scalar_count
    fields = Terms._fields.index("x"), *range(first_scalar - 2 * len(updates[0].tables), first_scalar, 2)
    address_places = [i * size + field for i in range(count) for field in fields]
    scalar_places = [8 * (i * size + first_scalar) for i in range(count)]
    write_scalars = struct.Struct(f"{scalar_count}d").pack_into

    def call(tensors: Sequence[Tensor], scalars: Sequence[Sequence[Scalar]], skip: Tensor | None) -> None:
        packed = template[:]  # threads may share an optimizer
        for i, place in enumerate(address_places):
            packed[place] = tensors[i].data_ptr()
        for i, place in enumerate(scalar_places):
            write_scalars(packed, place, *scalars[i])
        kernel(packed.buffer_info()[0], count, torch.get_num_threads())

    return call


@functools.lru_cache(maxsize=1024)
def _plan_for(rule: Rule, kind: Any, tables: tuple[tuple[torch.dtype, int], ...], scalars: int) -> Any:
    """The kernel, its accumulator, and what packs the fields of a table."""
    weight, x, width = kind
    acc, operands = accumulation_dtype(x, tables[0][0]), tuple(Operand(t, dims == 2) for t, dims in tables)
    kernel = _kernel(rule, (weight, x), acc, tile_for(width, acc), operands, scalars, False)
    return kernel, acc, struct.Struct(f"{11 + 2 * len(tables)}q{scalars}dqq").pack


def _columns_of(spans: Sequence[Sequence[Span]]) -> tuple[Sequence[Sequence[int]], Sequence[Terms]]:
    """A list for each field, as a loop over tables would take longer than the kernel; and their `whole`s."""
    if isinstance(spans, SpanColumns):
        return spans.columns, [spans.whole]
    *columns, wholes = zip(*chain.from_iterable(spans), strict=True)
    return columns, wholes


def _update_alike(rule: Rule, updates: SpanUpdates) -> None:
    (spans, tables, scalars, _, _), stride, threads = updates, updates.stride, torch.get_num_threads()
    (*lists, x_strides, x_rows, counts, widths), wholes = _columns_of(spans)
    (_, _, weights, x), rows = wholes[0], [t.shape[0] for t in tables[::stride]]
    kinds = tuple([(t.dtype, t.dim()) for t in tables[:stride]])
    kernel, acc, pack = _plan_for(rule, (dtype_of(weights), x.dtype, widths[0]), kinds, len(scalars[0]))
    if kernel is not None and max(rows).bit_length() + max(counts).bit_length() <= 64:
        sizes = {nnz: workspace_bytes(nnz, widths[0], acc, threads) for nnz in set(counts)}
        parts = list(chain.from_iterable(map(sizes.__getitem__, counts)))
        workspace = empty_on_cpu((sum(parts),), (1,), torch.uint8)
        starts = list(accumulate(parts[:-1], initial=workspace.data_ptr()))
        columns: list[Any] = [*lists, starts[::2], starts[1::2], x_strides, x_rows, rows, counts, widths]
        for i, (_, dims) in enumerate(kinds):
            columns += map(Tensor.data_ptr, tables[i::stride]), widths if dims == 2 else repeat(1)
        records = map(pack, *columns, *zip(*scalars, strict=True), repeat(0), widths)
        packed = array.array("q", b"".join(records))
        if kernel(packed.buffer_info()[0], len(spans), threads):
            return
    reference.update_rows(rule, list(map(updates.update, range(len(spans)))), acc)


def update_spans(rule: Rule, updates: SpanUpdates) -> None:
    (*_, counts, widths), wholes = _columns_of(updates.spans)
    dtypes = [(whole.x.dtype, dtype_of(whole.weights)) for whole in wholes]
    if min(counts) and widths[0] and len(set(widths)) == len(set(dtypes)) == 1:
        return _update_alike(rule, updates)
    kinds: dict[Any, list[int]] = defaultdict(list)
    for i, (count, width, dtype) in enumerate(zip(counts, widths, cycle(dtypes), strict=False)):
        if count and width:
            kinds[dtype, width].append(i)
    for chosen in kinds.values():
        _update_alike(rule, updates.only(chosen))
