"""Short ways for the commonest calls on matrices, where the rule takes longer than the kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor
from torch.nn import Parameter

from sparse_dispatch._core.autograd import from_values, tracks_gradient
from sparse_dispatch._core.layout import CSR, is_sparse
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.registry import SHORTCUTS, implements
from sparse_dispatch._core.results import own_pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.layer_shortcuts import product_with_layer
from sparse_dispatch._rules.products import LONGEST_DENSE_SIDE
from sparse_dispatch._rules.shapes import transposed_matrix
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.kernels.cpu.sparse_product import query
from sparse_dispatch.lowering.kernels.cpu.spread_rows import csr_to_dense
from sparse_dispatch.lowering.kernels.indices import same_indices
from sparse_dispatch.lowering.kernels.select import runs_cpp, runs_triton
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.prepared_call import MOST_CALLS, PreparedCall
from sparse_dispatch.lowering.primitives.segments import segments_if_valid
from sparse_dispatch.lowering.torch_internals import (
    any_autocast_enabled,
    guard_for,
    is_lazy,
    watched_without_modes,
)


def _runs_triton(x: Tensor) -> bool:
    return runs_triton(x.device)


def _is_plain_matrix(a: Any, runs: Callable[[Tensor], bool] = runs_cpp) -> TypeGuard[SparseTensor]:
    if type(a) is not SparseTensor or a._contents.pending or a._traced_values is not None:
        return False
    pattern, values = a._contents.pattern, a._contents.values
    is_matrix = len(pattern.shape) == 2 and values.dim() == 1 and not pattern.block
    return is_matrix and can_skip_operators(values, *pattern.indices, runs=runs) and not tracks_gradient(a)


def _arrays(a: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    offsets, ids = a._contents.pattern.indices
    return offsets, ids, a._contents.values


def _query(a: SparseTensor, b: SparseTensor) -> Tensor | None:
    left, right = a._pattern, b._pattern
    if (
        not (left.layout == right.layout == CSR and left.shape[1] == right.shape[0])
        or right.shape[1] > LONGEST_DENSE_SIDE
    ):
        return None
    if (found := query(_arrays(a), _arrays(b), left.shape[0], left.shape[1], right.shape[1])) is None:
        return None
    return from_values(Pattern(CSR, (left.shape[0], right.shape[1]), found[:2], True).owned(), found[2])


class _Prepared(NamedTuple):
    """See Note [Prepared calls]."""

    guard: Callable[..., bool]
    copies: list[tuple[Tensor, Any]]  # borrowed indices, and what the call reads in their place
    call: PreparedCall
    runs: Callable[[Tensor], bool]


def _first_product(ranks: tuple[int, ...], a: Any, x: Any) -> Tensor | None:
    runs = runs_cpp if runs_cpp(a._contents.values) else _runs_triton
    if not _is_plain_matrix(a, runs) or any_autocast_enabled():
        return None
    if type(x) is SparseTensor:
        return _query(a, x) if 2 in ranks and _is_plain_matrix(x) else None
    pattern, values = a._pattern, a._stored
    if (
        type(x) not in (Tensor, Parameter)
        or is_sparse(x)
        or x.is_mkldnn
        or x.is_nested
        or x.device != values.device
        or is_lazy(x)
    ):
        return None
    if x.dim() not in ranks or x.shape[0] != pattern.shape[1] or x.dtype != values.dtype or x.is_complex():
        return None
    needs_copy = pattern.borrowed and (pattern.layout != CSR or x.requires_grad)
    if runs is not runs_cpp and (needs_copy or not pattern.is_in_memory):
        # Only the CPU can tell without a wait whether a copy still holds, and a capture derives its own.
        return None
    entries = pattern.entries if needs_copy else pattern.stored_entries()
    call, calls, key = PreparedCall(entries, *pattern.shape), pattern.prepared_calls, (ranks, x.shape)
    if len(calls) >= MOST_CALLS:
        calls.clear()
    # Many patterns serve once, so the guard waits for a second call. It cannot tell grad mode from no_grad.
    if key not in calls or a.requires_grad:
        calls[key] = None
    else:
        copies = list(zip(pattern.indices, entries[:2], strict=True)) if needs_copy else []
        calls[key] = _Prepared(guard_for(a, values, x, *pattern.indices), copies, call, runs)
    return call(values, x)


def _product(ranks: tuple[int, ...], a: Any, x: Any, *options: Any) -> Tensor | None:
    if options or type(a) is not SparseTensor or a._contents.pending:
        return None
    pattern, values = a._contents.pattern, a._contents.values
    if type(x) in (Tensor, Parameter) and pattern.prepared_calls and not x.is_nested:
        guard, copies, call, runs = pattern.prepared_calls.get((ranks, x.shape)) or (None, (), None, runs_cpp)
        if guard and guard(a, values, x, *pattern.indices) and runs(x) and not watched_without_modes():
            for borrowed, copy in copies:
                if not same_indices(borrowed, copy):
                    break
            else:
                return call(values, x)  # type: ignore[no-any-return, misc]
    return _first_product(ranks, a, x)


for _names, _ranks in [
    ("matmul __matmul__ linalg_matmul", (1, 2)),
    ("mm spmm _sparse_mm", (2,)),
    ("mv", (1,)),
]:
    implements(*_names.split(), table=SHORTCUTS)(functools.partial(_product, _ranks))


@implements("addmm", "_sparse_addmm", table=SHORTCUTS)
def _plus_product(term: Any, a: Any, x: Any, *options: Any) -> Tensor | None:
    if type(x) is SparseTensor and type(a) is Tensor and not options and a.dim() == 2:
        return product_with_layer(a, x, term, 1) if term is not None else None
    if options or not {type(term), type(x)} <= {Tensor, Parameter} or not _is_plain_matrix(a):
        return None
    if (
        is_sparse(term) or term.dtype != x.dtype or x.dtype.itemsize < 4 or not term.is_cpu
    ):  # it would round twice
        return None
    fits = term.shape in (x.shape[1:], (a._pattern.shape[0], *x.shape[1:]))
    product = _product((2,), a, x) if fits else None
    return None if product is None else product.add_(term)


@implements("t", "T.__get__", "mT.__get__", table=SHORTCUTS)
def _transposed(a: Any) -> Tensor | None:
    if not _is_plain_matrix(a):
        return None
    own_pattern(view := transposed_matrix(a), (a,))
    return view


@implements("__getitem__", table=SHORTCUTS)
def _rows(a: Any, key: Any) -> Tensor | None:
    if type(key) is not Tensor or key.dim() != 1 or key.dtype not in INDICES or is_sparse(key):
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


implements("dense_dim", table=SHORTCUTS)(lambda a: a._stored.dim() - 1)  # rules ask it often
