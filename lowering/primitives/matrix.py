"""How the primitives are told where a matrix has entries, and what their dense operands must be like."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch.lowering.cost.formula import Cost, count_arithmetic, size_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.ir.epilogue import parse
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.memory import as_rows
from sparse_dispatch.lowering.kernels.ownership import axis_of

_TRANSPOSED = {"coo": "coo", "csr": "csc", "csc": "csr"}


class Entries(NamedTuple):
    """Entry k lies at (row[k], col[k]), in any order and perhaps more than once.

    In layout "csr" `row` holds offsets, and in "csc" `col` does. None stands for 0, 1, 2, ...
    """

    row: Tensor | None
    col: Tensor | None
    layout: str = "coo"

    def transposed(self) -> "Entries":
        return Entries(self.col, self.row, _TRANSPOSED[self.layout])

    def nnz(self, rows: int, columns: int) -> int:
        if self.row is None or self.col is None:
            return rows if self.row is None else columns
        return (self.col if self.layout == "csr" else self.row).shape[0]

    def axes(self, rows: int, columns: int, device: torch.device) -> tuple[Axis, Axis]:
        """See Note [Owned and borrowed indices]."""
        nnz = self.nnz(rows, columns)
        return (
            _axis(self.row, rows, nnz, self.layout == "csr", "row", device),
            _axis(self.col, columns, nnz, self.layout == "csc", "column", device),
        )


def _axis(
    indices: Tensor | None, size: int, nnz: int, compressed: bool, name: str, device: torch.device
) -> Axis:
    if indices is None:
        if size != nnz:
            raise OperandError(f"{nnz} entries cannot be the {size} {name}s of a matrix, one each")
        return Axis(None, size, nnz, device)
    if indices.device != device:
        raise OperandError(f"the {name} indices are on {indices.device}, but the operands are on {device}")
    return axis_of(indices, size, nnz, compressed, name)


def checked_weights(name: str, weights: Tensor | None, axis: Axis) -> Tensor | None:
    if weights is not None and (weights.shape != (axis.nnz,) or weights.device != axis.device):
        raise OperandError(
            f"{name}: {axis.nnz} entries on {axis.device} cannot take weights of shape "
            f"{tuple(weights.shape)} on {weights.device}"
        )
    return None if weights is None else weights.contiguous()


def as_terms(name: str, terms: Terms) -> Terms:
    """With the strides that the kernels need, if the lists fit each other."""
    (ids, sources, weights, x), nnz = terms, terms.nnz
    lists = [t for t in (ids, sources, weights) if t is not None]
    if (
        (sources is None and x.size(0) != nnz)
        or any(t.shape != (nnz,) or t.device != x.device for t in lists)
        or any(t is not None and t.dtype != torch.int64 for t in (ids, sources))
    ):
        described = ", ".join(f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in (x, *lists))
        raise OperandError(f"{name}: these do not make terms: {described}")
    ids, sources, weights = (t if t is None else t.contiguous() for t in (ids, sources, weights))
    return Terms(ids, sources, weights, x.contiguous() if x.size(1) == 1 else as_rows(x))


def broadcast_operand(operand: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    """With a column stride of 0 or 1."""
    matrix = operand.to(device).expand(shape)
    return matrix if matrix.dim() == 2 and matrix.stride(1) == 0 else as_rows(matrix)


def product_cost(result: Any, row: Any, col: Any, layout: str, weights: Any, x: Any, rows: Any) -> Cost:
    """Of visiting weights[k] * x[col[k]] for each entry, row by row."""
    nnz, width = Entries(row, col, layout).nnz(rows, x.shape[0]), math.prod(x.shape[1:])
    gathered = nnz * width * x.itemsize
    return Cost(
        nnz * width * (2 if weights is not None else 0 if row is None else 1),
        gathered + size_of(row, col, weights),
        size_of(result),
        lookups=nnz * (2 if weights is not None and layout == "csc" else 1) + rows,
        gathered=gathered,
        footprint=size_of(x),
    )


def with_epilogue(cost: Cost, result: Any, epilogue: str, operands: Any) -> Cost:
    flops = count_arithmetic(parse(epilogue).steps.values()) * math.prod(result.shape)
    return cost._replace(flops=cost.flops + flops, bytes_read=cost.bytes_read + size_of(operands))
