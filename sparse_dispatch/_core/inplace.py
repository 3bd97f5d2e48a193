"""Writing a result into an existing tensor."""

from typing import Any, cast

import torch
from torch import Tensor

from sparse_dispatch._core.autograd import from_values, record_overwrite, tracks_gradient, values_of
from sparse_dispatch._core.entries import coalesced, in_format, to_dense
from sparse_dispatch._core.fallback import NotTraceable
from sparse_dispatch._core.layout import COO, is_sparse
from sparse_dispatch._core.lost_writes import expect_read
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._core.views import ViewContents, link_of, live_views, stored_like
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import (
    count_as_written,
    is_readable,
    is_traced,
    is_transformed,
    surely,
)


def _base_of(a: SparseTensor) -> SparseTensor:
    return link.base if (link := link_of(a)) else a


def _changes_history(target: SparseTensor, values: Tensor) -> bool:
    return any(map(tracks_gradient, (target, _base_of(target), values))) or any(
        map(is_transformed, (target._stored, values))
    )


def can_write_values(target: SparseTensor, values: Tensor) -> bool:
    """Whether it is enough to put `values` into the stored ones, and to call `record_write`."""
    return target._contents.shares_values and not _changes_history(target, values)


def record_write(target: SparseTensor) -> None:
    root = target._contents.root
    root.writes += 1
    if is_traced(root.values):
        for view in live_views(root):  # now, while Dynamo expects new sizes
            cast(ViewContents, view._contents).update()
        return
    for a in (target, _base_of(target), *live_views(root)):
        count_as_written(a)
    if root.is_selection and not (target.is_leaf and target.requires_grad):  # a parameter is meant
        expect_read(root)


def _require_writable(name: str, target: SparseTensor, values: Tensor) -> None:
    link, base = link_of(target), _base_of(target)
    if any(tracks_gradient(a) and a.is_leaf for a in (target, base)):
        what = "a leaf tensor" if target.is_leaf and tracks_gradient(target) else "a view of a leaf tensor"
        raise RuntimeError(f"{name}: {what} that requires grad cannot be changed in place")
    if link and not link.has_history and (tracks_gradient(base) or tracks_gradient(values)):
        raise RuntimeError(
            f"{name}: no gradient can pass through a write to a view that was taken under no_grad; take the "
            "view again"
        )


def _renew_history(a: SparseTensor, whole: SparseTensor) -> None:
    """`a` is a view of what `whole` holds."""
    contents = cast(ViewContents, a._contents)
    current = contents.from_root(whole)
    contents.hold(current._pattern, current._stored)
    record_overwrite(a, values_of(current))


def _renew_view(view: SparseTensor, rewritten: SparseTensor | None, has_new_entries: bool) -> None:
    """If its base is the one whose history was `rewritten`, or if its gradient has other entries to reach."""
    link = link_of(view)
    if not (link and link.has_history) or (view.is_leaf and view.requires_grad):
        return
    base = link.base
    if base is rewritten or (
        has_new_entries and base.requires_grad and not torch.is_inference_mode_enabled()
    ):
        with torch.enable_grad():
            _renew_history(view, base._contents.to_root(base))


def _overwrite_sparse(name: str, target: SparseTensor, result: Tensor) -> None:
    """See Note [Views]."""
    if not isinstance(result, SparseTensor):
        raise OperandError(f"{name}: the result is dense and cannot be written into a sparse tensor")
    result = stored_like(cast(SparseTensor, result.to(target.dtype)), target._pattern)
    _require_writable(name, target, values := values_of(result))
    contents, root, base = target._contents, target._contents.root, _base_of(target)
    keeps_pattern = result._pattern.same_as(contents.pattern)
    if keeps_pattern and can_write_values(target, values):
        contents.values.copy_(values.detach())
        return record_write(target)

    changes_history = _changes_history(target, values)
    if contents is not root:
        result = contents.to_root(result)
        if not result._pattern.same_as(root.pattern) and root.pattern.is_coalesced:
            result = (
                from_values(root.pattern, sample(result, root.pattern))
                if keeps_pattern
                else coalesced(result)
            )
        keeps_pattern, values = result._pattern.same_as(root.pattern), values_of(result)
    if root.is_graph_input and (changes_history or (root.has_fixed_pattern and not keeps_pattern)):
        raise NotTraceable(f"{name} changes the pattern or the history of a graph's sparse input")
    values = values.to(root.values)
    # Traced values carry their history, so there a new history needs new values.
    in_place = keeps_pattern and not (changes_history and not is_readable(values))
    if in_place:
        root.values.copy_(values.detach())
    else:
        values = values.clone()
        root.pattern, root.values = result._pattern.to(values.device).owned(), values.detach()
        root.is_graph_input = False

    if changes_history:
        whole = base if base._contents is root else SparseTensor._holding(root)
        record_overwrite(whole, values)
        if whole is not base:
            _renew_history(base, whole)
    for view in live_views(root):
        _renew_view(view, base if changes_history else None, has_new_entries=not in_place)
    record_write(target)


def _overwrite_native(name: str, target: Tensor, result: Tensor) -> Tensor:
    if tracks_gradient(target) or tracks_gradient(result):
        raise NotImplementedError(
            f"{name}: no gradient can pass through a write into a native tensor; wrap it"
        )
    wrapped: Any = wrap_tensor(target).clone()
    _overwrite_sparse(name, wrapped, result)
    native = unwrap_tensor(wrapped)
    return (target if target.layout == COO else target.resize_as_sparse_(native)).copy_(native)


def overwrite(name: str, target: Tensor, result: Tensor) -> Tensor:
    """Differentiable. Checks everything before it changes anything."""
    pairs = zip(result.shape, target.shape, strict=False)
    if result.dim() != target.dim() or any(surely(a != b) for a, b in pairs):
        raise OperandError(
            f"{name}: a result of shape {tuple(result.shape)} does not fit a tensor of shape "
            f"{tuple(target.shape)}"
        )
    if name != "copy_" and not torch.can_cast(result.dtype, target.dtype):
        raise OperandError(f"{name}: a {result.dtype} result cannot be written into a {target.dtype} tensor")
    if isinstance(target, SparseTensor):
        _overwrite_sparse(name, target, result)
        return target
    if is_sparse(target):
        return _overwrite_native(name, target, result)
    return target.copy_(to_dense(result) if isinstance(result, SparseTensor) else result)


def become(name: str, target: Tensor, result: Tensor) -> Tensor:
    """Takes on the shape and the layout of the result too."""
    if tracks_gradient(target) or tracks_gradient(result):
        raise NotImplementedError(f"{name}: no gradient can pass through a change of shape in place")
    if isinstance(target, SparseTensor) and is_traced(target._stored):
        raise NotTraceable(f"{name} changes the shape of a sparse tensor in place")
    target.data = result
    return target


def write_out(name: str, target: Tensor, result: Tensor) -> Tensor:
    """As `out=` does, which gives an empty tensor the shape that it needs."""
    if target.numel() == 0 and target.shape != result.shape and torch.can_cast(result.dtype, target.dtype):
        if not is_sparse(target):
            target.resize_(result.shape)
        elif isinstance(target, SparseTensor) and isinstance(result, SparseTensor):
            result = in_format(result, target._pattern.format.fitting(result._pattern.shape))
            return become(name, target, result.to(target, copy=True))
    return overwrite(name, target, result)
