"""solve: x such that a @ x = b, and the determinant of `a`, in double precision.

A GPU solves a triangular system by cuSPARSE. All else runs on the CPU, by SciPy's SuperLU.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.factors import SINGULAR, factors_of
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.library import define, needs_autograd, quickest
from sparse_dispatch.lowering.primitives.matrix import Entries, checked_weights
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.torch_internals import Function

TRANSPOSED_FORM = {"general": "general", "lower": "upper", "upper": "lower"}
_MATRIX = "Tensor row, Tensor col, str layout, Tensor values"


def stays_on(device: torch.device, form: str) -> bool:
    return device.type == "cpu" or (form != "general" and runs_triton(device))


def _axes(row: Tensor, col: Tensor, layout: str, values: Tensor, size: int) -> tuple[Axis, Axis]:
    axes = Entries(row, col, layout).axes(size, size, values.device)
    checked_weights("solve", values, axes[0])
    return axes


def _substitute(axes: tuple[Axis, ...], values: Tensor, b: Tensor, form: str) -> Tensor:
    ids, size = torch.stack([axis.ids for axis in axes]).long(), b.size(0)
    a = torch.sparse_coo_tensor(ids, values, (size, size), device=b.device, check_invariants=False).coalesce()
    if ((a.indices()[0] == a.indices()[1]) & (a.values() != 0)).sum() != size:
        raise torch.linalg.LinAlgError(SINGULAR)
    return torch.triangular_solve(b.contiguous(), a.to_sparse_csr(), upper=form == "upper").solution


def _solve(
    row: Tensor, col: Tensor, layout: str, values: Tensor, b: Tensor, form: str, adjoint: bool
) -> Tensor:
    axes, x = _axes(row, col, layout, values, b.size(0)), b.new_empty(b.shape)
    if not b.numel():
        return x
    wide = torch.promote_types(b.dtype, torch.float64)
    if form == "general" or not runs_triton(b.device):
        return x.copy_(factors_of(axes, values, form).solve(b.to(wide), adjoint))
    if values.isnan().any():
        return x.fill_(torch.nan)
    matrix = (axes[::-1], values.conj().resolve_conj()) if adjoint else (axes, values)
    return x.copy_(
        _substitute(matrix[0], matrix[1].to(wide), b.to(wide), TRANSPOSED_FORM[form] if adjoint else form)
    )


_SOLVE = define(
    f"solve({_MATRIX}, Tensor b, str form, bool adjoint) -> Tensor",
    _solve,
    lambda *arguments: arguments[4].new_empty(arguments[4].shape),
    needs_host=True,
)


class _Solve(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _SOLVE(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        row, col, ctx.layout, values, _, ctx.form, ctx.adjoint = inputs
        ctx.save_for_backward(row, col, values, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row, col, values, x = ctx.saved_tensors
        grad_b = solve(row, col, ctx.layout, values, grad, ctx.form, not ctx.adjoint)
        p, q = (x, grad_b) if ctx.adjoint else (grad_b, x)
        grad_values = (
            -sampled_dot(Entries(row, col, ctx.layout), p, q.conj()) if ctx.needs_input_grad[3] else None
        )
        return None, None, None, grad_values, grad_b, None, None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        if any(dim is not None for dim in dims[:4]):
            return one_at_a_time(solve, info, dims, arguments), 0
        b = arguments[4].movedim(dims[4], 1)
        return solve(*arguments[:4], b.flatten(1), *arguments[5:]).view(b.shape), 1


def solve(*arguments: Any) -> Tensor:
    """Differentiable. `b` is a matrix, and `form` is "general", "lower" or "upper"."""
    row, col, _, values, b = arguments[:5]
    x: Tensor = (_Solve.apply if needs_autograd(values, b) else quickest(_SOLVE, row, col, values, b))(
        *arguments
    )
    return x


def _new_determinant(row: Any, col: Any, layout: str, values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    return values.new_empty(()), values.new_empty((), dtype=values.dtype.to_real())


def _determinant(*matrix: Any) -> tuple[Tensor, ...]:
    found = factors_of(_axes(*matrix), matrix[3], "general").sign_and_logarithm()
    return tuple(x.fill_(number) for x, number in zip(_new_determinant(*matrix), found, strict=True))


def _inverse(*matrix: Any) -> Tensor:
    axes, values = _axes(*matrix), matrix[3]
    return values.new_empty(values.shape).copy_(factors_of(axes, values, "general").inverse_adjoint_at(*axes))  # type: ignore[no-any-return]


_DETERMINANT = define(
    f"log_determinant({_MATRIX}, SymInt size) -> (Tensor, Tensor)",
    _determinant,
    _new_determinant,
    needs_host=True,
)
_INVERSE = define(
    f"sampled_inverse({_MATRIX}, SymInt size) -> Tensor",
    _inverse,
    lambda *matrix: matrix[3].new_empty(matrix[3].shape),
    needs_host=True,
)


class _Determinant(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _DETERMINANT(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        row, col, ctx.layout, values, ctx.size = inputs
        ctx.save_for_backward(row, col, values, output[0])
        if not values.is_complex():
            ctx.mark_non_differentiable(output[0])

    @staticmethod
    def backward(ctx: Any, of_sign: Tensor, of_logarithm: Tensor) -> tuple[Tensor | None, ...]:
        row, col, values, sign = ctx.saved_tensors
        grad = of_logarithm + 1j * (of_sign * sign.conj()).imag if values.is_complex() else of_logarithm
        if not needs_autograd(values):
            return None, None, None, grad * _INVERSE(row, col, ctx.layout, values, ctx.size), None
        # A second derivative takes the whole inverse.
        identity = torch.eye(ctx.size, dtype=values.dtype, device=values.device)
        inverse = solve(row, col, ctx.layout, values, identity, "general", True)
        return None, None, None, grad * sampled_dot(Entries(row, col, ctx.layout), inverse, identity), None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        return one_at_a_time(_Determinant.apply, info, dims, arguments), (0, 0)


def log_determinant(*matrix: Any) -> tuple[Tensor, Tensor]:
    """Differentiable. The sign, and the logarithm of the magnitude."""
    return (_Determinant.apply if needs_autograd(matrix[3]) else _DETERMINANT)(*matrix)  # type: ignore[no-any-return]


def _cost_of_substituting(result: Any, matrix: Any, size: Any, width: Any) -> Cost:
    """For a general matrix this is a lower bound: the fill-in is not known ahead."""
    nnz, itemsize = matrix[3].shape[0], matrix[3].itemsize
    gathered, footprint = nnz * width * itemsize, size * width * itemsize
    read = gathered + size_of(matrix) + footprint
    return Cost(2 * nnz * width, read, size_of(result), lookups=nnz, gathered=gathered, footprint=footprint)


cost_of(_SOLVE)(lambda result, *arguments: _cost_of_substituting(result, arguments[:4], *arguments[4].shape))
cost_of(_DETERMINANT)(lambda result, *matrix: _cost_of_substituting(result, matrix[:4], matrix[4], 1))
cost_of(_INVERSE)(lambda result, *matrix: _cost_of_substituting(result, matrix[:4], matrix[4], matrix[4]))
