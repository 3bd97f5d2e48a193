"""sum_terms: for each distinct position, the sum of weights[k] * x[sources[k]] over its terms k.

It is `group` and then `segment_reduce`, or on the CPU one kernel that does both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype, index_dtype
from sparse_dispatch.lowering.ir.updates import SKIPPED, Terms
from sparse_dispatch.lowering.kernels.cpu.sum_terms import sum_terms as in_one_kernel
from sparse_dispatch.lowering.kernels.index_checks import asserted_ids
from sparse_dispatch.lowering.kernels.indices import find_runs, sort_keys
from sparse_dispatch.lowering.primitives.group import group
from sparse_dispatch.lowering.primitives.library import can_skip_operators
from sparse_dispatch.lowering.primitives.matrix import Entries, as_terms
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce


def sum_terms(
    coordinates: Sequence[Tensor],
    sizes: Sequence[int],
    sources: Tensor | None,
    weights: Tensor | None,
    x: Tensor,
    dtype: torch.dtype,
    divisor: float = 1,
) -> tuple[Tensor, Tensor]:
    """The positions in order, one in each column, and their sums. Terms add as listed. Differentiable."""
    are_floats = {dtype, x.dtype, (x if weights is None else weights).dtype} <= set(FLOATS)
    if len(sizes) == 1 and are_floats and can_skip_operators(x, weights):
        terms = as_terms("sum_terms", Terms(coordinates[0].long(), sources, weights, x))
        if found := in_one_kernel(terms, sizes[0], dtype, divisor):
            return found
    distinct, order, offsets = group(coordinates, sizes)
    entries, count = Entries(offsets, order if sources is None else sources[order], "csr"), distinct.size(1)
    weights = None if weights is None else weights[order]
    if divisor == 1:
        return distinct, segment_reduce(entries, weights, x, count, dtype)
    sums = segment_reduce(entries, weights, x, count, accumulation_dtype(x.dtype, dtype))
    return distinct, sums.div_(divisor).to(dtype)


def padded_sums(terms: Terms, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """On a GPU, with no wait for the number of distinct ids: SKIPPED ones follow them, with sums of zero."""
    (ids, sources, weights, x), count = terms, min(terms.nnz, size + 1)
    assert ids is not None
    if not count:
        return ids.long(), x.new_empty((0, x.size(1)), dtype=dtype)
    ids = asserted_ids(ids, size, index_dtype(size), "sum_terms: an id", "terms")
    ordered, order = sort_keys(ids, size + 1)
    offsets, order = find_runs(ordered)[0][: count + 1].long(), order.long()
    distinct = torch.cat([ordered, ordered.new_full((1,), size)])[offsets[:-1]].long()
    entries = Entries(offsets, order if sources is None else sources[order], "csr")
    sums = segment_reduce(entries, None if weights is None else weights[order], x, count, dtype)
    is_padding = distinct == size
    return distinct.masked_fill_(is_padding, SKIPPED), sums.masked_fill_(is_padding.unsqueeze(1), 0)
