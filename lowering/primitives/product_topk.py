"""product_topk: the k greatest or least elements in each row of a sparse product, which is never made."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of
from sparse_dispatch.lowering.dtypes import accumulation_dtype
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.select import kernels_for
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.library import define
from sparse_dispatch.lowering.primitives.sparse_product import Matrix, cost_of_terms, factors_of, schema_of


def _empty(*arguments: Any) -> tuple[Tensor, Tensor]:
    a, b, shape = arguments[3], arguments[7], (arguments[8], arguments[11])
    return a.new_empty(shape, dtype=accumulation_dtype(a.dtype, b.dtype)), a.new_empty(
        shape, dtype=torch.int64
    )


def _run(*arguments: Any) -> tuple[Tensor, Tensor]:
    rows, inner, columns, k, largest = arguments[8:]
    if not 0 <= k <= columns:
        raise OperandError(f"topk: there are no {k} elements in a dimension of size {columns}")
    a, b = factors_of(Matrix(*arguments[:4]), (rows, inner), Matrix(*arguments[4:8]), (inner, columns))
    require_room("topk", f"{rows:,} rows of {k:,}", rows * k * (8 + a.values.itemsize), a.row.device)
    kernels = kernels_for(a.row.device, (a.values.dtype,) * 2)
    return kernels.product_topk(a, b, k, largest) if rows and k else _empty(*arguments)


# The values in order, in the accumulation dtype, and their columns. It has no derivative.
product_topk = define(
    f"product_topk({schema_of('a')}, {schema_of('b')}, SymInt rows, SymInt inner, SymInt columns, SymInt k, "
    "bool largest) -> (Tensor, Tensor)",
    _run,
    _empty,
    needs_host=True,
)


@cost_of(product_topk)
def _cost(results: Any, *arguments: Any) -> Cost:
    return cost_of_terms(results, arguments[:4], arguments[4:8], arguments[9])
