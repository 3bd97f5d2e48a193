"""Each kind of parameter and gradient, as rows for `update_rows`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core.entries import zero_ids
from sparse_dispatch._core.layout import COO, is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.pattern import ravel
from sparse_dispatch._core.table_gradient import Pending, concatenated, pending_of
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import FLOATS
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.spans import WIDEST, Span
from sparse_dispatch.lowering.torch_internals import has_plain_storage
from sparse_dispatch.optim import _sparse_parameters


def _as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def memory_order(p: Tensor) -> list[int]:
    """The dimensions from the outermost to the innermost."""
    return sorted(range(p.dim()), key=p.stride, reverse=True)


class Target:
    """One parameter in one step. Making it checks the gradient, and changes no value."""

    def __init__(self, p: Tensor, grad: Tensor, by_row: bool) -> None:
        self.parameter, self._write_back = p, list[Callable[[], Any]]()
        self.sparse: SparseTensor | None = None
        self.dense, self._order = p.detach(), list[int]()
        self._is_direct = self._has_rows = False
        grad = wrap_tensor(grad, wait=is_sparse(p))
        if is_sparse(p):
            self._take_values(p, grad)
        elif pending := pending_of(grad):
            self.terms, self._has_rows = concatenated(pending.parts, padded=True), True
        elif isinstance(grad, SparseTensor):
            self._take_entries(grad, by_row)
            self._has_rows = p.dim() == 2 and grad._sparse_dims == 1
        else:
            if not (by_row or p.is_contiguous()):  # channels last, say, which then needs no copy
                grad = grad.permute(order := memory_order(p))
                self._order = order
            self._is_direct = grad.is_contiguous() and not grad.is_complex() and grad.numel() > 0
            self._take_dense(grad, by_row)

    @property
    def is_direct(self) -> bool:
        """Whether the rows are the very memory of a dense parameter, its gradient and its state."""
        return self._is_direct and not self._write_back

    @property
    def is_table(self) -> bool:
        """Likewise, but for a sparse gradient of whole rows."""
        return self._has_rows and not self._write_back and self.dense.dtype in FLOATS

    def _take_dense(self, grad: Tensor, by_row: bool) -> None:
        rows, grad = grad.size(0) if by_row else 1, _as_real(grad)
        self.terms = Terms(None, None, None, grad.reshape(rows, grad.numel() // max(rows, 1)))

    def _take_values(self, p: Tensor, grad: Tensor) -> None:
        sparse: Any = wrap_tensor(p)
        before = sparse._pattern
        self.dense, gradient = _sparse_parameters.values_and_gradient(sparse, grad)
        if sparse is not p:  # native
            self._write_back.append(lambda: torch.autograd.graph.increment_version(p))
            shares_values = p.layout == COO or p.detach().values().data_ptr() == self.dense.data_ptr()
            if sparse._pattern is not before or not shares_values:
                self._write_back.append(lambda: p.resize_as_sparse_(new := unwrap_tensor(sparse)).copy_(new))
        self.sparse = sparse
        self._take_dense(gradient, by_row=False)

    def _take_entries(self, grad: SparseTensor, by_row: bool) -> None:
        """What the gradient stores counts as a row: one element, if all its dimensions are sparse."""
        if by_row and grad._sparse_dims > 1:
            raise NotImplementedError(
                f"RowwiseAdagrad: a gradient must store whole rows, not {grad._sparse_dims} sparse dimensions"
            )
        pattern, values = grad._pattern, _as_real(grad._stored)
        if pattern.layout == COO:
            pattern.checked(wait=False)  # its indices may have been changed in place
        ids = ravel(pattern.coordinates(), pattern.shape) if pattern.shape else zero_ids(values)
        self.terms = Terms(ids, None, None, values.reshape(len(ids), math.prod(values.shape[1:])))

    def _as_rows(self, x: Tensor) -> Tensor:
        per_row, x = x.shape != self.dense.shape, _as_real(x.permute(self._order) if self._order else x)
        if not x.is_contiguous():
            original, x = x, x.contiguous()
            self._write_back.append(lambda: original.copy_(x))
        width = self.terms.x.size(1)
        return x.view(-1) if per_row else x.view(x.numel() // width if width else len(self.terms.x), width)

    def tables(self, states: Sequence[Tensor]) -> list[Tensor]:
        return [self._as_rows(x) for x in (self.dense, *states)]

    def finish(self) -> None:
        for write in reversed(self._write_back):
            write()


def spans_of(grad: Tensor, is_on_gpu: bool) -> Sequence[Span] | None:
    """The gradient of a table, as SpanUpdates takes it. None if it must go through a Target."""
    if type(grad) is not SparseTensor:
        return None
    contents = grad._contents
    if type(pending := contents.pending) is Pending:
        spans = pending.spans
        if len(spans) == 1 or (
            is_on_gpu and pending.width <= WIDEST and all(span.whole is spans[0].whole for span in spans)
        ):
            return spans
        return [Span.of(concatenated(pending.parts, padded=True))]
    pattern, values = contents.pattern, contents.values
    if pattern.layout != COO or pattern.borrowed or values.dim() != 2 or not has_plain_storage(values):
        return None
    return [Span.of(Terms(pattern.indices[0].long(), None, None, values))]
