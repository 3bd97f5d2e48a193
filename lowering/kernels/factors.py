"""SuperLU's factors of a matrix, kept with its indices for as long as its values stay the same.

The values are compared with a copy, because a version counter misses writes through NumPy and `.data`.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels.axis import Axis, derived_from

SINGULAR = "solve: the matrix is singular"
_SOLVED_AT_ONCE = 1 << 22  # elements of the inverse


class Factors:
    def __init__(self, axes: tuple[Axis, Axis], values: Tensor, form: str) -> None:
        import scipy.sparse.linalg  # takes a third of a second

        self.values, self._form, self._size = values.detach().clone(), form, axes[0].size
        self._has_nan = bool(values.isnan().any())  # which SuperLU would call singular
        self._dtype, self._lock = torch.promote_types(values.dtype, torch.float64), threading.Lock()
        data, ids = values.to(self._dtype).numpy(force=True), tuple(x.ids.numpy(force=True) for x in axes)
        matrix = scipy.sparse.csc_array((data, ids), (self._size, self._size))
        self._triangle, self._lu = None if form == "general" else matrix, None
        if form == "general" and self._size and not self._has_nan:
            try:
                self._lu = scipy.sparse.linalg.splu(matrix)
            except RuntimeError as error:
                if "singular" not in str(error):
                    raise

    def _substitute(self, b: Any, adjoint: bool) -> Any:
        import scipy.sparse.linalg

        matrix = self._triangle.conj().T if adjoint else self._triangle  # type: ignore[union-attr]
        if not matrix.diagonal().all():  # type: ignore[union-attr]
            raise torch.linalg.LinAlgError(SINGULAR)
        return scipy.sparse.linalg.spsolve_triangular(matrix, b, lower=(self._form == "lower") != adjoint)

    def solve(self, b: Tensor, adjoint: bool) -> Tensor:
        """On the CPU."""
        if self._has_nan:
            return torch.full_like(b, torch.nan)
        if self._triangle is not None:
            return torch.from_numpy(self._substitute(b.numpy(force=True), adjoint))
        if self._lu is None:
            raise torch.linalg.LinAlgError(SINGULAR)
        with self._lock:
            return torch.from_numpy(self._lu.solve(b.numpy(force=True), "H" if adjoint else "N"))

    def sign_and_logarithm(self) -> tuple[Any, float]:
        import scipy.sparse.csgraph

        if self._lu is None:
            return (math.nan, math.nan) if self._has_nan else (0, -math.inf) if self._size else (1, 0)
        pivots, lu = torch.from_numpy(self._lu.U.diagonal()), self._lu
        moves = scipy.sparse.coo_array((lu.perm_r + 1, (lu.perm_r, lu.perm_c)), lu.shape)
        cycles = scipy.sparse.csgraph.connected_components(moves, directed=False)[0]
        return (-1) ** (self._size - cycles) * pivots.sgn().prod().item(), pivots.abs().log().sum().item()

    def inverse_adjoint_at(self, row: Axis, col: Axis) -> Tensor:
        """At each entry. It takes one substitution for each column."""
        found = torch.full((row.nnz,), torch.nan, dtype=self._dtype)
        rows, (columns, order) = row.ids.cpu(), col.ids.cpu().sort()
        step = max(_SOLVED_AT_ONCE // max(self._size, 1), 1)
        for first in range(0, self._size if self._lu else 0, step):
            end = min(first + step, self._size)
            unit = torch.zeros(end - first, self._size, dtype=self._dtype)
            unit.diagonal(first).fill_(1)
            part = slice(*torch.searchsorted(columns, torch.tensor([first, end])).tolist())
            found[order[part]] = self.solve(unit.t(), True)[rows[order[part]], columns[part] - first]
        return found


def factors_of(axes: tuple[Axis, Axis], values: Tensor, form: str) -> Factors:
    kept = derived_from(axes, "factors", dict[str, Factors])
    factors = kept.get(form)
    if factors is None or factors.values.dtype != values.dtype or not torch.equal(factors.values, values):
        factors = kept[form] = Factors(axes, values, form)
    return factors
