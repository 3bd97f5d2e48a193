"""Between native sparse tensors and SparseTensor, sharing memory and passing gradients."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._autograd import tracks_gradient
from sparse_dispatch._entries import coalesced, sample, without_repeats
from sparse_dispatch._layout import BSC, BSR, COO, CSR, is_sparse
from sparse_dispatch._pattern import Pattern
from sparse_dispatch._tensor import Contents, SparseTensor
from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.torch_internals import native_coo_parts

# The backward of these nodes is grad.sparse_mask(result), for CSR by way of a dense copy of a native
# gradient. Handed a SparseTensor, they run our rule instead.
_CONSTRUCTOR_NODES = ("SparseCompressedTensorBackward", "SparseCooTensorWithDimsAndTensorsBackward")


def why_unsupported(native: Tensor) -> str | None:
    if native.layout in (BSR, BSC):
        return f"the layout {native.layout} is not supported; convert with to_sparse_csr()"
    if native.dim() != native.sparse_dim() + native.dense_dim():
        return "batched compressed tensors are not supported; convert with to_sparse_coo()"
    if native.sparse_dim() == 0:
        return "a tensor with no sparse dimension is not supported; convert with to_dense()"
    return None


def contents_of(native: Tensor) -> Contents:
    """Checked, and sharing the tensor's memory."""
    if reason := why_unsupported(native):
        raise NotImplementedError(f"wrap: {reason}")
    native = native.detach()
    shape = tuple(native.shape[: native.sparse_dim()])
    if native.layout == COO:
        matrix, values = native_coo_parts(native)
        pattern = Pattern.coo(matrix.detach(), shape, native.is_coalesced())
    else:
        by_row = native.layout == CSR
        row = native.crow_indices() if by_row else native.row_indices()
        col = native.col_indices() if by_row else native.ccol_indices()
        pattern, values = Pattern(native.layout, shape, (row.detach(), col.detach()), True), native.values()
    pattern = pattern.checked()
    if values.shape != (pattern.nnz, *native.shape[len(shape) :]):
        raise PatternError(
            f"a tensor of shape {tuple(native.shape)} with {pattern.nnz} entries cannot have values of "
            f"shape {tuple(values.shape)}"
        )
    return Contents(pattern, values.detach())


def native_from(pattern: Pattern, values: Tensor) -> Tensor:
    """Knows nothing of autograd."""
    shape = (*pattern.shape, *values.shape[1:])
    options: dict[str, Any] = {"device": values.device, "check_invariants": False}
    if pattern.layout == COO:
        matrix = pattern.index_matrix()
        return torch.sparse_coo_tensor(matrix, values, shape, is_coalesced=pattern.is_coalesced, **options)
    offsets, ids = pattern.indices if pattern.compressed_dim == 0 else pattern.indices[::-1]
    return torch.sparse_compressed_tensor(offsets, ids, values, shape, layout=pattern.layout, **options)


def _gradient_on(pattern: Pattern, grad: Tensor) -> SparseTensor:
    return without_repeats(pattern, sample(wrap_tensor(grad), pattern))


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, native: Tensor, stays_wrapped: bool) -> SparseTensor:
        contents = contents_of(native)
        ctx.pattern = contents.pattern
        ctx.stays_wrapped = stays_wrapped
        return SparseTensor._holding(contents)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = _gradient_on(ctx.pattern, grad)
        return grad if ctx.stays_wrapped else unwrap_tensor(grad), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: SparseTensor) -> Tensor:
        ctx.pattern = a._pattern
        return native_from(a._pattern, a._stored)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> SparseTensor:
        return _gradient_on(ctx.pattern, grad)


def _accumulate_for(leaf: Tensor, node: Any) -> None:
    """Stock autograd cannot add this leaf's gradients, so they arrive wrapped and are unwrapped after."""

    def add_earlier(grads: tuple[Tensor | None]) -> tuple[Tensor | None]:
        grad, earlier = grads[0], leaf.grad
        if grad is None or earlier is None:
            return grads
        total, leaf.grad = wrap_tensor(grad) + earlier, None
        return (total,)

    def unwrap_total(*_: Any) -> None:
        if isinstance(leaf.grad, SparseTensor):
            leaf.grad = unwrap_tensor(leaf.grad)

    if "sparse_dispatch" not in node.metadata:
        node.metadata["sparse_dispatch"] = (
            node.register_prehook(add_earlier),
            node.register_hook(unwrap_total),
        )


def wrap_tensor(x: Tensor) -> Tensor:
    """A native sparse tensor as a SparseTensor; anything else as it is."""
    if isinstance(x, SparseTensor) or not is_sparse(x):
        return x
    if not tracks_gradient(x):
        return SparseTensor._holding(contents_of(x))
    stock_cannot_add = x.is_leaf and (x.layout not in (COO, CSR) or x.dtype in HALF)
    from_constructor = type(x.grad_fn).__name__.startswith(_CONSTRUCTOR_NODES)
    wrapped: Tensor = _Wrap.apply(x, stock_cannot_add or from_constructor)
    if stock_cannot_add:
        _accumulate_for(x, wrapped.grad_fn.next_functions[0][0])  # type: ignore[union-attr]
    return wrapped


def unwrap_tensor(a: SparseTensor) -> Tensor:
    # Stock kernels take the indices of a compressed tensor to be sorted and distinct.
    a = a if a._pattern.layout == COO else coalesced(a)
    native: Tensor = _Unwrap.apply(a) if tracks_gradient(a) else native_from(a._pattern, a._stored)
    return native
