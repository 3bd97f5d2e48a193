"""A sparse matrix whose rows are spread over the ranks of a mesh."""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import tracks_gradient, values_of
from sparse_dispatch._core.entries import take_rows
from sparse_dispatch._core.layout import CSR, is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.distributed import _halo, _shards
from sparse_dispatch.distributed._messages import INPUT_ERRORS, agree, require_agreement
from sparse_dispatch.distributed._torch_internals import outside_graphs
from sparse_dispatch.lowering.dtypes import name_of
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.primitives.matrix import Entries
from sparse_dispatch.lowering.primitives.segment_reduce import segment_reduce

_NAME = "ShardedMatrix"


def _as_matrix(rows: Any) -> SparseTensor:
    a = wrap_tensor(rows) if is_sparse(rows) else None
    if not isinstance(a, SparseTensor) or (a.dim(), a._sparse_dims) != (2, 2):
        kind = f"a {rows.dim()}-D {rows.layout} tensor" if isinstance(rows, Tensor) else type(rows).__name__
        raise OperandError(f"{_NAME}: needs a sparse matrix with two sparse dimensions, not {kind}")
    return a


def _is_distributed(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


class ShardedMatrix:
    """A sparse matrix of which each rank of a 1-D DeviceMesh gives some consecutive rows, with all columns.

    `a @ x` takes this rank's rows of a dense `x`, those in `a.local_columns`, and gives its rows of the
    product, those in `a.local_rows`. Only the rows of `x` that a rank's entries refer to travel to it. Every
    rank calls it together, and runs backward through the result. The values may change between products, and
    may require a gradient; the indices are fixed.
    """

    def __init__(self, rows: Tensor, mesh: Any) -> None:
        self.mesh, self._group = mesh, _shards.group_of(_NAME, mesh)
        ranks, me, count = self._group.size(), self._group.rank(), 0
        claim: str | Exception
        try:
            a = _as_matrix(rows)
            claim, count = f"{a.size(1)} columns, dtype {name_of(a.dtype)}", a.size(0)
        except INPUT_ERRORS as error:
            claim = error
        counts = agree(_NAME, claim, [[count]] * ranks, self._group, torch.device(mesh.device_type))
        self._row_bounds = [0, *itertools.accumulate(count for (count,) in counts)]
        self.shape = torch.Size((self._row_bounds[-1], a.size(1)))
        # So that one product of a square matrix can be the operand of the next.
        bounds = self._row_bounds if self.shape[0] == self.shape[1] else _shards.even_bounds(a.size(1), ranks)
        self.local_rows, self.local_columns = (
            range(*self._row_bounds[me : me + 2]),
            range(*bounds[me : me + 2]),
        )
        self._column_bounds, self._rows, self._pattern = bounds, rows if rows.requires_grad else a, a._pattern

        # The columns are numbered anew: this rank's own, and then the others that it needs.
        (row, column), own = self._pattern.coordinates(), self.local_columns
        is_remote = (column < own.start) | (column >= own.stop)
        wanted, places = column[is_remote].unique(return_inverse=True)
        column = (column - own.start).masked_scatter_(is_remote, places + len(own))
        is_csr = self._pattern.layout == CSR
        self._entries = (
            Entries(self._pattern.offsets.clone(), column, "csr") if is_csr else Entries(row, column)
        )
        self._asked, self._route = _halo.request(_NAME, "", wanted, bounds, self._group)

    def __repr__(self) -> str:
        return f"{_NAME}(shape={tuple(self.shape)}, local_rows={self.local_rows})"

    def _values(self) -> Tensor:
        a = _as_matrix(self._rows)
        mine, now = self._pattern, a._pattern
        is_alike = (mine.format, mine.block, mine.nnz) == (now.format, now.block, now.nnz)
        if now is not mine and not (is_alike and all(map(torch.equal, mine.indices, now.indices))):
            raise OperandError(f"{_NAME}: the indices have changed; make a new one")
        return values_of(a)

    def _claim(self, x: Tensor, values: Tensor) -> str:
        if not isinstance(x, Tensor) or is_sparse(x) or x.dim() not in (1, 2):
            raise OperandError(f"{_NAME}: the operand must be a dense matrix or vector")
        if len(x) != len(self.local_columns):
            raise OperandError(
                f"{_NAME}: this rank must give the rows {self.local_columns} of the operand, not {len(x)}"
            )
        if x.device != values.device or (
            x.dtype != values.dtype and not torch.is_autocast_enabled(x.device.type)
        ):
            raise OperandError(
                f"{_NAME}: a {values.dtype} matrix on {values.device} cannot multiply a {x.dtype} operand on "
                f"{x.device}"
            )
        shape, gradient = (self.shape[1], *x.shape[1:]), "with" if tracks_gradient(x) else "without"
        return f"an operand with shape {shape}, dtype {name_of(x.dtype)}, {gradient} a gradient"

    def _of_distributed(self, x: Tensor) -> Tensor:
        results, operands = (_shards.Sharding(self.mesh, size) for size in self.shape)
        if (results.bounds, operands.bounds) != (self._row_bounds, self._column_bounds):
            raise OperandError(f"{_NAME}: for a DTensor, the rows must be split as `torch.chunk` splits them")
        return results.whole(self @ operands.shard(f"{_NAME}: the operand", x))

    @outside_graphs
    def __matmul__(self, x: Tensor) -> Tensor:
        if _is_distributed(x):
            return self._of_distributed(x)
        claim: str | Exception
        try:
            claim = self._claim(x, values := self._values())
        except INPUT_ERRORS as error:
            claim = error
        require_agreement(_NAME, claim, self._group, self._asked.device)
        needed = torch.cat([x, _halo.deliver(take_rows(x, self._asked), self._route)])
        return segment_reduce(self._entries, values, needed, len(self.local_rows))
