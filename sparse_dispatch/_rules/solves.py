"""Linear systems with a sparse matrix, and its determinant. A solution is dense."""

import math
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core import fallback
from sparse_dispatch._core.autograd import values_of
from sparse_dispatch._core.listing import Listing, with_sparse_dims
from sparse_dispatch._core.operands import broadcast_shape, differ, same_device, same_shape
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.registry import implements
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._rules.products import is_matrix
from sparse_dispatch._rules.shared.broadcast import broadcast
from sparse_dispatch._rules.shared.elementwise import as_dense
from sparse_dispatch.lowering.dtypes import is_inexact
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.limits import require_room
from sparse_dispatch.lowering.primitives.solve import TRANSPOSED_FORM, log_determinant, solve, stays_on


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
    total = math.prod(batch) * size
    if is_matrix(a) and form == "general":  # its own indices, with which the factors are kept
        return solve(*a._pattern.entries, values_of(a), b, form, False)
    listing = Listing.of(broadcast(a, (*batch, size, size)), len(batch) + 2)
    if form != "general":
        below = listing.ids[-2] - listing.ids[-1]
        listing = listing.where((below if form == "lower" else -below) >= int(unit))
    *batch_ids, row, col = listing.ids
    row, col = (ravel([*batch_ids, ids], (*batch, size)) for ids in (row, col))
    values = listing.values
    if unit:
        diagonal = torch.arange(total, device=a.device)
        row, col = torch.cat([row, diagonal]), torch.cat([col, diagonal])
        values = torch.cat([values, values.new_ones(total)])
    return solve(row, col, "coo", values, b.reshape(total, b.size(-1)), form, False).view(b.shape)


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


def _require_square(name: str, a: SparseTensor) -> None:
    if a.dim() < 2 or differ(a.size(-1), a.size(-2)) or not is_inexact(a.dtype):
        raise OperandError(
            f"{name}: needs square matrices of a floating-point or complex dtype, not shape "
            f"{tuple(a.shape)} in {a.dtype}"
        )


@implements("linalg_inv", "inverse")
def inverse(input: SparseTensor) -> Tensor:
    _require_square("inv", input)
    require_room("inv", f"a dense result of shape {tuple(input.shape)}", input.numel() * 32, input.device)
    return _solve("inv", input, torch.eye(input.size(-1), dtype=input.dtype, device=input.device), "general")


@implements("linalg_slogdet", "slogdet")
def slogdet(input: Any, name: str = "slogdet") -> Any:
    _require_square(name, input)
    if not stays_on(input.device, "general"):
        fallback.report(fallback.Fallback(name, "the CPU"), [input])
    if input.dim() == 2:
        a = with_sparse_dims(input, 2)
        found = log_determinant(*a._pattern.entries, values_of(a), a.size(0))
    elif members := [slogdet(x, name) for x in with_sparse_dims(input, input.dim()).unbind()]:
        found = tuple(map(torch.stack, zip(*members, strict=True)))  # type: ignore[assignment]
    else:
        found = torch.linalg.slogdet(as_dense(input))
    return torch.return_types.linalg_slogdet(found)  # type: ignore[attr-defined]


@implements("logdet")
def logdet(input: SparseTensor) -> Any:
    sign, logarithm = slogdet(input, "logdet")
    return logarithm + sign.log() if input.is_complex() else logarithm.masked_fill(sign < 0, torch.nan)


@implements("linalg_det", "det")
def det(input: SparseTensor) -> Any:
    sign, logarithm = slogdet(
        input.to(torch.promote_types(input.dtype, torch.float64)) if is_inexact(input.dtype) else input, "det"
    )
    return (sign * logarithm.exp()).to(input.dtype)
