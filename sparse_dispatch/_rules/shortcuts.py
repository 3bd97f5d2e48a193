"""Short ways for the commonest calls on matrices on the CPU, where the rule takes longer than the kernel.

Note [Prepared calls]
The first product of a pattern with an operand of some shape finds its kernel and its arguments, and leaves
them on the pattern with a guard. Later ones check that guard, and call the kernel.
"""

import functools
from typing import Any, TypeGuard

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, tracks_gradient
from sparse_dispatch._core.layout import CSR
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import SHORTCUTS, implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import LONGEST_DENSE_SIDE
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.kernels.cpu.sparse_product import query
from sparse_dispatch.lowering.kernels.cpu.spread_rows import csr_to_dense
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.segment_reduce import prepared_product, segment_reduce
from sparse_dispatch.lowering.primitives.segments import segments_if_valid
from sparse_dispatch.lowering.torch_internals import any_autocast_enabled, guard_for, watched_without_modes

_MOST_CALLS = 16  # for one pattern


def _is_plain_matrix(a: Any) -> TypeGuard[SparseTensor]:
    if type(a) is not SparseTensor or a._contents.pending or a._traced_values is not None:
        return False
    pattern, values = a._contents.pattern, a._contents.values
    is_matrix = len(pattern.shape) == 2 and values.dim() == 1 and not pattern.block
    return is_matrix and can_skip_operators(values, *pattern.indices) and not tracks_gradient(a)


def _arrays(a: SparseTensor) -> tuple[Tensor, ...]:
    return (*a._contents.pattern.indices, a._contents.values)


def _query(a: SparseTensor, b: SparseTensor) -> Tensor | None:
    left, right = a._pattern, b._pattern
    if (
        not (left.layout == right.layout == CSR and left.shape[1] == right.shape[0])
        or right.shape[1] > LONGEST_DENSE_SIDE
    ):
        return None
    if (found := query(_arrays(a), _arrays(b), *left.shape, right.shape[1])) is None:
        return None
    return from_values(Pattern(CSR, (left.shape[0], right.shape[1]), found[:2], True).owned(), found[2])


def _first_product(ranks: tuple[int, ...], a: Any, x: Any) -> Tensor | None:
    if not _is_plain_matrix(a) or any_autocast_enabled():
        return None
    if type(x) is SparseTensor:
        return _query(a, x) if 2 in ranks and _is_plain_matrix(x) else None
    pattern, values = a._pattern, a._stored
    if type(x) not in (Tensor, torch.nn.Parameter) or x.layout is not torch.strided or not x.is_cpu:
        return None
    if x.dim() not in ranks or x.shape[0] != pattern.shape[1] or x.dtype != values.dtype:
        return None
    entries = pattern.stored_entries(x)
    if not (can_skip_operators(x) and (call := prepared_product(entries, values, x, pattern.shape[0]))):
        return segment_reduce(entries, values, x, pattern.shape[0])
    # Under no_grad, an operand may require grad, which a guard would accept again in grad mode.
    if (pattern.layout == CSR or not pattern.borrowed) and not (x.requires_grad or a.requires_grad):
        calls = pattern.prepared_calls
        if len(calls) == _MOST_CALLS:
            calls.clear()
        calls[ranks, x.shape] = guard_for(a, values, x, *pattern.indices), call
    return call(values, x)


def _product(ranks: tuple[int, ...], a: Any, x: Any, *options: Any) -> Tensor | None:
    if options:
        return None
    if type(a) is SparseTensor and type(x) is Tensor and not a._contents.pending:
        pattern, values = a._contents.pattern, a._contents.values
        if (calls := pattern.prepared_calls) and (found := calls.get((ranks, x.shape))):
            holds, call = found
            if holds(a, values, x, *pattern.indices) and runs_cpp(x) and not watched_without_modes():
                return call(values, x)  # type: ignore[no-any-return]
    return _first_product(ranks, a, x)


for _names, _ranks in [
    ("matmul __matmul__ linalg_matmul", (1, 2)),
    ("mm spmm _sparse_mm", (2,)),
    ("mv", (1,)),
]:
    implements(*_names.split(), table=SHORTCUTS)(functools.partial(_product, _ranks))


@implements("__getitem__", table=SHORTCUTS)
def _rows(a: Any, key: Any) -> Tensor | None:
    if (
        type(key) is not Tensor
        or key.dim() != 1
        or key.dtype not in INDICES
        or key.layout is not torch.strided
    ):
        return None
    if not (_is_plain_matrix(a) and a._pattern.layout == CSR and can_skip_operators(key)):
        return None
    (offsets, ids, values), columns = _arrays(a), a._pattern.shape[1]
    if (
        found := segments_if_valid(offsets, key, (ids, values))
    ) is None:  # the rule names a bad id, or wraps it
        return None
    picked = Pattern(CSR, (key.numel(), columns), (found[0], found[1]), False).part_of(a._pattern)
    return from_values(picked.owned(), found[2])


@implements("to_dense", table=SHORTCUTS)
def _to_dense(a: Any, *options: Any) -> Tensor | None:
    is_csr = not options and _is_plain_matrix(a) and a._pattern.layout == CSR
    return csr_to_dense(*_arrays(a), *a._pattern.shape) if is_csr else None
