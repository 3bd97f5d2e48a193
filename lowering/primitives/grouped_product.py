"""Products whose weights depend on a row's type, without a copy of the weights for each row.

grouped_product: out[k] = x[k] @ weights[types[k]]
grouped_outer:   out[t] = the sum of outer(x[k], y[k]) over the rows k of type t

They are each other's derivative, but have none: the compiler emits them after differentiation. The types come
as one axis of an edge program does.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.kernels.select import kernels_on
from sparse_dispatch.lowering.primitives.edge_program import axes_of
from sparse_dispatch.lowering.primitives.library import define_on_pattern


def _new_output(x: Tensor, types: Any, forms: Any, sizes: Sequence[int], nnz: int, other: Tensor) -> Tensor:
    return x.new_empty((nnz, other.size(2)) if other.dim() == 3 else (sizes[0], x.size(1), other.size(1)))


def _define(name: str, dims: int) -> Any:
    def run(x: Tensor, types: Any, forms: Any, sizes: Sequence[int], nnz: int, other: Tensor) -> Tensor:
        leading = (sizes[0], x.size(-1)) if dims == 3 else (nnz,)
        if (x.shape[:-1], other.shape[:-1], other.dtype) != ((nnz,), leading, x.dtype):
            given = " and ".join(f"{tuple(t.shape)} in {t.dtype}" for t in (x, other))
            raise OperandError(f"{name}: {given} do not fit {nnz} rows of {sizes[0]} types")
        [axis], output = axes_of(types, forms, sizes, nnz), _new_output(x, types, forms, sizes, nnz, other)
        getattr(kernels_on(x.device), name)(axis, x.contiguous(), other, output)
        return output

    schema = (
        f"{name}(Tensor x, Tensor[] types, str[] forms, SymInt[] sizes, SymInt nnz, Tensor other) -> Tensor"
    )
    return define_on_pattern(schema, run, _new_output)


PRODUCT, OUTER = _define("grouped_product", 3), _define("grouped_outer", 2)


@cost_of(PRODUCT, OUTER)
def _cost(result: Any, x: Any, types: Any, forms: Any, sizes: Any, nnz: Any, other: Any) -> Cost:
    return Cost(2 * nnz * x.shape[1] * other.shape[-1], size_of(x, types, other), size_of(result))
