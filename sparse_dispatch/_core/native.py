"""Between native sparse tensors and SparseTensor, sharing memory and passing gradients."""

from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core import compressed
from sparse_dispatch._core.autograd import keep_pattern, tracks_gradient
from sparse_dispatch._core.entries import coalesced, without_repeats
from sparse_dispatch._core.layout import COMPRESSED_DIM, COO, CSR, is_sparse
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import Contents, SparseTensor
from sparse_dispatch.lowering.dtypes import HALF
from sparse_dispatch.lowering.errors import PatternError
from sparse_dispatch.lowering.torch_internals import native_coo_parts, outside_transforms, saved_result

# The backward of these nodes is grad.sparse_mask(result), for CSR by way of a dense copy of a native
# gradient. Handed a SparseTensor, they run our rule instead.
_CONSTRUCTOR_NODES = ("SparseCompressedTensorBackward", "SparseCooTensorWithDimsAndTensorsBackward")


def compressed_arrays(native: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if COMPRESSED_DIM[native.layout]:
        return native.ccol_indices(), native.row_indices(), native.values()
    return native.crow_indices(), native.col_indices(), native.values()


def contents_of(native: Tensor, wait: bool = True) -> Contents:
    """Checked, and sharing the tensor's memory."""
    native = native.detach().resolve_conj()
    if native.layout != COO:
        arrays = [t.detach() for t in compressed_arrays(native)]
        pattern, values = compressed.from_arrays(native.layout, native.shape, *arrays, True)  # type: ignore[call-arg, arg-type]
        return Contents(pattern.checked(wait), values)
    matrix, values = native_coo_parts(native)
    pattern = Pattern.coo(
        matrix.detach(), native.shape[: native.sparse_dim()], native.is_coalesced()
    ).checked(wait)
    if values.shape != (pattern.nnz, *native.shape[len(pattern.shape) :]):
        raise PatternError(
            f"a tensor of shape {tuple(native.shape)} with {pattern.nnz} entries cannot have values of "
            f"shape {tuple(values.shape)}"
        )
    return Contents(pattern, values.detach())


def native_from(pattern: Pattern, values: Tensor) -> Tensor:
    """Knows nothing of autograd. A batch must be even."""
    pattern = pattern.handed_out()  # stock operators write to indices
    shape = (*pattern.shape, *values.shape[1:])
    options: dict[str, Any] = {"device": values.device, "check_invariants": False}
    if pattern.layout == COO:
        matrix = pattern.index_matrix() if pattern.matrix is None else pattern.matrix
        return torch.sparse_coo_tensor(matrix, values, shape, is_coalesced=pattern.is_coalesced, **options)
    offsets, ids = (
        compressed.native_offsets(pattern).contiguous(),
        compressed.native_ids(pattern).contiguous(),
    )
    values = compressed.native_values(pattern, values.contiguous())
    return torch.sparse_compressed_tensor(offsets, ids, values, shape, layout=pattern.layout, **options)


def _gradient_on(pattern: Pattern, grad: Tensor) -> SparseTensor:
    return without_repeats(pattern, sample(wrap_tensor(grad), pattern))


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, native: Tensor, stays_wrapped: bool) -> SparseTensor:
        contents = contents_of(native)
        keep_pattern(ctx, contents.pattern)
        ctx.stays_wrapped = stays_wrapped
        return SparseTensor._holding(contents)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        grad = _gradient_on(ctx.pattern, grad)
        return grad if ctx.stays_wrapped else unwrap_tensor(grad), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: SparseTensor) -> Tensor:
        keep_pattern(ctx, a._pattern)
        return native_from(a._pattern, a._stored)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> SparseTensor | None:
        return None if grad is None else _gradient_on(ctx.pattern, grad)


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


def is_constructor_node(node: Any) -> bool:
    return type(node).__name__.startswith(_CONSTRUCTOR_NODES)


def _keep_differentiable(node: Any) -> None:
    """The backward of a native constructor cuts its result off the graph, which loses second derivatives."""
    if type(node).__name__.startswith("CoalesceBackward"):
        node = node.next_functions[0][0]
    if not is_constructor_node(node) or "sparse_dispatch" in node.metadata:
        return
    if (native := saved_result(node)) is None:
        return

    def recompute(_: Any, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
        if grads[0] is None or not tracks_gradient(grads[0]):
            return None
        pattern = contents_of(native).pattern
        return (compressed.native_values(pattern, sample(wrap_tensor(grads[0]), pattern)),)

    node.metadata["sparse_dispatch"] = node.register_hook(recompute)


def wrap_tensor(x: Tensor, wait: bool = True) -> Tensor:
    """A native sparse tensor as a SparseTensor; anything else as it is."""
    if isinstance(x, SparseTensor) or not is_sparse(x):
        return x
    if not tracks_gradient(x):
        return SparseTensor._holding(contents_of(x, wait))
    stock_cannot_add = x.is_leaf and (
        x.dtype in HALF or not (x.layout == COO or (x.layout, x.dim()) == (CSR, 2))
    )
    from_constructor = is_constructor_node(x.grad_fn)
    _keep_differentiable(x.grad_fn)
    with outside_transforms():
        wrapped: Tensor = _Wrap.apply(x, stock_cannot_add or from_constructor)
    if stock_cannot_add:
        _accumulate_for(x, wrapped.grad_fn.next_functions[0][0])  # type: ignore[union-attr]
    return wrapped


def unwrap_tensor(a: SparseTensor) -> Tensor:
    # Stock kernels take the indices of a compressed tensor to be sorted and distinct.
    a = a if a._pattern.layout == COO else compressed.evened(coalesced(a))
    native: Tensor = _Unwrap.apply(a) if tracks_gradient(a) else native_from(a._pattern, a._stored)
    return native
