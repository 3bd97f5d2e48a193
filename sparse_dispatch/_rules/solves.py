"""Linear systems with a sparse matrix. The solution is dense."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core import fallback
from sparse_dispatch._core.listing import Listing
from sparse_dispatch._core.operands import broadcast_shape, differ, same_device, same_shape
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.shared.broadcast import broadcast
from sparse_dispatch._rules.shared.elementwise import as_dense
from sparse_dispatch.lowering.dtypes import is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.solve import TRANSPOSED_FORM, solve, stays_on


def _solve(name: str, a: SparseTensor, b: Tensor, form: str, left: bool = True, unit: bool = False) -> Tensor:
    """A batch is solved as one block-diagonal system."""
    if (
        a.dim() < 2
        or b.dim() < 2
        or differ(a.size(-1), a.size(-2))
        or differ(a.size(-1), b.size(-2 if left else -1))
    ):
        raise OperandError(
            f"{name}: needs a square matrix and a right-hand side that fits it, not shapes "
            f"{tuple(a.shape)} and {tuple(b.shape)}"
        )
    if a.dtype != b.dtype or not is_inexact(a.dtype):
        raise OperandError(f"{name}: needs one floating-point or complex dtype, not {a.dtype} and {b.dtype}")
    same_device(name, a, b)
    if not left:
        return _solve(name, a.mT, b.mT, TRANSPOSED_FORM[form], unit=unit).mT  # type: ignore[arg-type]
    if not stays_on(a.device, form):
        fallback.report(fallback.Fallback(name, "the CPU"), [a])
    batch, size = broadcast_shape(name, a.shape[:-2], b.shape[:-2]), a.size(-1)
    b = b.expand(*batch, *b.shape[-2:])
    if a.dim() == 2 and batch:  # one factorisation serves them all
        columns = b.movedim(-2, 0)
        return _solve(name, a, columns.flatten(1), form, unit=unit).view(columns.shape).movedim(0, -2)
    listing = Listing.of(broadcast(a, (*batch, size, size)), len(batch) + 2)
    if form != "general":
        below = listing.ids[-2] - listing.ids[-1]
        listing = listing.where((below if form == "lower" else -below) >= int(unit))
    *batch_ids, row, col = listing.ids
    row, col = (ravel([*batch_ids, ids], (*batch, size)) for ids in (row, col))
    values, total = listing.values, math.prod(batch) * size
    if unit:
        diagonal = torch.arange(total, device=a.device)
        row, col, values = (
            torch.cat([row, diagonal]),
            torch.cat([col, diagonal]),
            torch.cat([values, values.new_ones(total)]),
        )
    return solve(row, col, values, b.reshape(total, b.size(-1)), form).view(b.shape)


@implements("linalg_solve", "_spsolve")
def linalg_solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    b = as_dense(B)
    if not isinstance(A, SparseTensor):
        return torch.linalg.solve(A, b, left=left)  # type: ignore[no-any-return]
    if left and (b.dim() == 1 or same_shape(b.shape, A.shape[:-1])):
        return _solve("solve", A, b.unsqueeze(-1), "general").squeeze(-1)
    return _solve("solve", A, b, "general", left)


@implements("linalg_solve_triangular")
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    b = as_dense(B)
    if not isinstance(input, SparseTensor):
        return torch.linalg.solve_triangular(input, b, upper=upper, left=left, unitriangular=unitriangular)  # type: ignore[no-any-return]
    return _solve("solve_triangular", input, b, "upper" if upper else "lower", left, unitriangular)


@implements("triangular_solve")
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = solve_triangular(
        A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return torch.return_types.triangular_solve((x, A.expand(*x.shape[:-2], *A.shape[-2:]).clone()))
