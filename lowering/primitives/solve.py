"""solve: x such that a @ x = b, in double precision.

A GPU solves a triangular system by cuSPARSE. Every other is solved on the CPU, by SciPy's SuperLU.
"""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, cost_of, size_of
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.select import runs_triton
from sparse_dispatch.lowering.primitives.batching import one_at_a_time
from sparse_dispatch.lowering.primitives.library import define, needs_autograd
from sparse_dispatch.lowering.primitives.matrix import Entries, checked_weights
from sparse_dispatch.lowering.primitives.sampled_dot import sampled_dot
from sparse_dispatch.lowering.torch_internals import Function

TRANSPOSED_FORM = {"general": "general", "lower": "upper", "upper": "lower"}


def stays_on(device: torch.device, form: str) -> bool:
    return device.type == "cpu" or (form != "general" and runs_triton(device))


def _substitute(axes: tuple[Axis, Axis], values: Tensor, b: Tensor, form: str) -> Tensor:
    ids, size = torch.stack([axis.ids for axis in axes]).long(), b.size(0)
    a = torch.sparse_coo_tensor(ids, values, (size, size), device=b.device, check_invariants=False).coalesce()
    if ((a.indices()[0] == a.indices()[1]) & (a.values() != 0)).sum() != size:
        raise torch.linalg.LinAlgError("solve: the matrix is singular")
    return torch.triangular_solve(b.contiguous(), a.to_sparse_csr(), upper=form == "upper").solution


def _implementation(row: Tensor, col: Tensor, values: Tensor, b: Tensor, form: str) -> Tensor:
    size, wide = b.size(0), torch.promote_types(b.dtype, torch.float64)
    axes = Entries(row, col).axes(size, size, b.device)
    checked_weights("solve", values, axes[0])
    if not b.numel():
        return b.new_empty(b.shape)
    if values.isnan().any():  # which SuperLU would call singular
        return b.new_full(b.shape, torch.nan)
    if form != "general" and runs_triton(b.device):
        return b.new_empty(b.shape).copy_(_substitute(axes, values.to(wide), b.to(wide), form))
    import scipy.sparse.linalg  # takes a third of a second

    data, rhs = (x.to(wide).numpy(force=True) for x in (values, b))
    a = scipy.sparse.csc_array((data, tuple(axis.ids.numpy(force=True) for axis in axes)), (size, size))
    try:
        if form == "general":
            x = scipy.sparse.linalg.splu(a).solve(rhs)
        else:
            x = scipy.sparse.linalg.spsolve_triangular(a, rhs, lower=form == "lower")
    except (RuntimeError, ValueError) as error:
        if "singular" not in str(error):
            raise
        raise torch.linalg.LinAlgError("solve: the matrix is singular") from None
    return b.new_empty(b.shape).copy_(torch.from_numpy(x))


_OPERATOR = define(
    "solve(Tensor row, Tensor col, Tensor values, Tensor b, str form) -> Tensor",
    _implementation,
    lambda row, col, values, b, form: b.new_empty(b.shape),
    needs_host=True,
)


class _Solve(Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _OPERATOR(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.form = inputs[4]
        ctx.save_for_backward(*inputs[:3], output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        row, col, values, x = ctx.saved_tensors
        grad_b = solve(col, row, values.conj(), grad, TRANSPOSED_FORM[ctx.form])
        grad_values = -sampled_dot(Entries(row, col), grad_b, x.conj()) if ctx.needs_input_grad[2] else None
        return None, None, grad_values, grad_b, None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> Any:
        if any(dim is not None for dim in dims[:3]):
            return one_at_a_time(solve, info, dims, arguments), 0
        row, col, values, b, form = arguments
        b = b.movedim(dims[3], 1)
        return solve(row, col, values, b.flatten(1), form).view(b.shape), 1


def solve(row: Tensor, col: Tensor, values: Tensor, b: Tensor, form: str) -> Tensor:
    """Differentiable. `b` is a matrix, and `form` is "general", "lower" or "upper"."""
    x: Tensor = (_Solve.apply if needs_autograd(values, b) else _OPERATOR)(row, col, values, b, form)
    return x


@cost_of(_OPERATOR)
def _cost(result: Any, row: Any, col: Any, values: Any, b: Any, form: str) -> Cost:
    """Of one substitution. For a general matrix that is a lower bound: the fill-in is not known ahead."""
    nnz, width = values.shape[0], b.shape[1]
    gathered = nnz * width * b.itemsize
    read = gathered + size_of(row, col, values, b)
    return Cost(2 * nnz * width, read, size_of(result), lookups=nnz, gathered=gathered, footprint=size_of(b))
