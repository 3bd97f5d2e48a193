"""sum_terms: for each distinct position, the sum of weights[k] * x[sources[k]] over its terms k.

It is `group` and then `segment_reduce`, or on the CPU one kernel that does both.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.cpu.sum_terms import sum_terms as in_one_kernel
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
