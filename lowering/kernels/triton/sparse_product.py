"""sparse_product and sampled_sparse_dot in Triton.

Both list their terms, in equal shares whatever the rows, and sum them with segment_reduce. The host waits for
the number of terms.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from sparse_dispatch.lowering.ir.epilogue import IDENTITY
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.indices import find_runs, offsets_of, sort_keys
from sparse_dispatch.lowering.kernels.reference import sparse_product as reference
from sparse_dispatch.lowering.kernels.reference.sparse_product import Factor
from sparse_dispatch.lowering.kernels.triton.launch import launch
from sparse_dispatch.lowering.kernels.triton.search import POSITIONS, last_not_above, positions
from sparse_dispatch.lowering.kernels.triton.segment_reduce import segment_reduce


@triton.jit(do_not_specialize=["owners", "total", "columns", "left_count"])
def list_terms_kernel(
    term_offsets: tl.tensor,
    owners: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    inner: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    col: tl.tensor,
    right: tl.tensor,
    columns: tl.tensor,
    left_keys: tl.tensor,
    left: tl.tensor,
    left_count: tl.tensor,
    keys: tl.tensor,
    terms: tl.tensor,
    POSITIONS: tl.constexpr,
) -> None:
    """A term pairs an owner with an entry of row inner[owner] of the right factor.

    Its left factor is the owner's own value, or with `left_keys` the value at the term's key, if any.
    """
    t = positions(POSITIONS)
    live, owner = t < total, last_not_above(term_offsets, owners, t)
    k = tl.load(offsets + tl.load(inner + owner)) + (t - tl.load(term_offsets + owner))
    entry = k if order is None else tl.load(order + k, live, other=0)
    key = tl.load(row + owner).to(tl.int64) * columns + tl.load(col + entry, live, other=0)
    factor = tl.load(right + entry, live, other=0)
    if left_keys is None:
        tl.store(keys + t, key, live)
        tl.store(terms + t, tl.load(left + owner) * factor, live)
    else:
        at = last_not_above(left_keys, left_count, key)
        tl.store(terms + t, tl.where(tl.load(left_keys + at) == key, tl.load(left + at) * factor, 0), live)


def _terms(
    row: Axis, inner: Axis, left_keys: Tensor | None, left: Tensor, right: Factor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the terms of each owner begin, then their keys and their values."""
    offsets, order = right.row.grouping
    term_offsets = F.pad(offsets.diff()[inner.ids].cumsum(0), (1, 0))
    total = int(term_offsets[-1])
    keys, terms = term_offsets.new_empty(total if left_keys is None else 0), left.new_empty(total)
    launch(
        list_terms_kernel,
        left.device,
        triton.cdiv(total, POSITIONS),
        *(term_offsets, row.nnz, total, row.ids, inner.ids),
        *(offsets, order, right.col.ids, right.values.contiguous(), right.col.size),
        *(left_keys, left.contiguous(), len(left), keys, terms),
        POSITIONS=POSITIONS,
    )
    return term_offsets, keys, terms


def _sums(offsets: Tensor, order: Tensor | None, terms: Tensor) -> Tensor:
    count, sums = len(terms), terms.new_empty(len(offsets) - 1)
    row, col = Axis(offsets, len(sums), count, sums.device, True), Axis(order, count, count, sums.device)
    segment_reduce(row, col, None, terms[:, None], terms.dtype, IDENTITY, (), [sums[:, None]])
    return sums


def _merged(keys: Tensor, bound: int, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys in order, and the sum of each."""
    keys, order = sort_keys(keys, bound)
    offsets, runs = find_runs(keys)
    offsets = offsets[: int(runs) + 1]
    return keys[offsets[:-1]], _sums(offsets, order, terms)


def sparse_product(a: Factor, b: Factor) -> tuple[Tensor, Tensor, Tensor]:
    _, keys, terms = _terms(a.row, a.col, None, a.values, b)
    columns = max(b.col.size, 1)
    keys, values = _merged(keys, a.row.size * columns, terms)
    return offsets_of(keys // columns, a.row.size, torch.int64), keys % columns, values


def sampled_sparse_dot(row: Axis, col: Axis, p: Factor, q: Factor) -> Tensor:
    if not p.row.nnz:
        return p.values.new_zeros(row.nnz)
    keys = torch.add(p.col.ids, p.row.ids.long(), alpha=p.col.size)
    term_offsets, _, terms = _terms(row, col, *_merged(keys, p.row.size * p.col.size, p.values), q)
    return _sums(term_offsets, None, terms)


def product_topk(a: Factor, b: Factor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    return reference.product_topk(a, b, k, largest, sparse_product)
