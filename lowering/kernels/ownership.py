"""From an index tensor to its Axis.

Note [Owned and borrowed indices]
An *owned* index tensor is one that nothing will write to: the library made it, and has not handed it out. It
is checked once, and carries its Axis.

Any other is *borrowed*, and may be rewritten by any route. Version counters would not tell: a native sparse
tensor does not share them with the tensors that it was built from, and NumPy, `.data` and Inductor's reuse of
buffers all write without counting. So a kernel checks borrowed indices as it reads them, or reads a copy. On
the CPU a copy serves again if the contents still agree, which saves sorting it again. A GPU takes a new one.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparse_dispatch.lowering.kernels import streams
from sparse_dispatch.lowering.kernels.axis import Axis, PreparedAxis
from sparse_dispatch.lowering.kernels.index_checks import checked_axis
from sparse_dispatch.lowering.kernels.select import runs_cpp, runs_triton
from sparse_dispatch.lowering.torch_internals import (
    operators_are_watched,
    outside_every_mode,
    outside_transforms,
)

T = TypeVar("T")
_AXES, _NOTES, _DERIVED = "sparse_dispatch_axes", "sparse_dispatch_notes", "derived"
_MOST_NOTES = 16  # for one storage, which may have many slices
# The latest few copies outlive their originals, for models that rebuild equal indices on every step.
_MOST_RECENT, _MOST_RECENT_ENTRIES = 8, 1 << 24
_recent: tuple[Axis, ...] = ()


def own(indices: Tensor) -> None:
    """Promises that nothing will write to them."""
    indices.__dict__.setdefault(_AXES, {})


def is_owned(indices: Tensor) -> bool:
    return _AXES in indices.__dict__


def _kind(size: int, nnz: int, compressed: bool, device: torch.device) -> Hashable:
    # Another stream might read what is derived before it is written.
    return size, nnz, compressed, streams.current_stream(device)


def unobserved(compute: Callable[[], T], device: torch.device) -> T:
    """For indices that are kept: they are no part of what runs now, and backward may save them."""
    if not (operators_are_watched() or torch.is_inference_mode_enabled()):
        return compute()
    with outside_transforms() if runs_triton(device) else outside_every_mode(), torch.inference_mode(False):
        return compute()


def owned_with(axis: Axis, equal: Tensor | None = None) -> Tensor:
    """An owned alias of the axis's indices, or of `equal` ones, which would form a cycle with it."""
    alias: Tensor = (axis.stored if equal is None else equal).detach()  # type: ignore[union-attr]
    alias.__dict__[_AXES] = {_kind(axis.size, axis.nnz, axis.compressed, axis.device): axis}
    return alias


def with_derived(checked: Tensor, **derived: Any) -> Tensor:
    """An alias for one kernel, whose PreparedAxis has these attributes."""
    alias = checked.detach()
    alias.__dict__[_AXES] = {_DERIVED: {name: x for name, x in derived.items() if x is not None}}
    return alias


def notes_on(indices: Tensor) -> dict[Hashable, Any]:
    """What was learnt about borrowed memory. It goes with that memory, and may be out of date."""
    notes: dict[Hashable, Any] = vars(indices.untyped_storage()).setdefault(_NOTES, {})
    for old in list(notes)[:-_MOST_NOTES]:
        notes.pop(old, None)
    return notes


def _remember(axis: Axis) -> None:
    global _recent
    kept = [axis, *(other for other in _recent if other is not axis)][:_MOST_RECENT]
    while sum([other.nnz for other in kept]) > _MOST_RECENT_ENTRIES:
        kept.pop()
    _recent = tuple(kept)


def _copy_of(indices: Tensor, size: int, nnz: int, compressed: bool, name: str, from_end: bool) -> Axis:
    kind, notes = (size, nnz, compressed), notes_on(indices)
    key = indices.data_ptr(), kind
    if (axis := notes.get(key)) is not None and axis.holds(indices):
        return axis  # type: ignore[no-any-return]
    alike = (other for other in _recent if (other.size, other.nnz, other.compressed) == kind)
    axis = next((other for other in alike if other.holds(indices)), None)
    axis = notes[key] = axis or unobserved(
        lambda: checked_axis(indices, *kind, name, from_end, True), indices.device
    )
    _remember(axis)
    return axis


def axis_of(
    indices: Tensor,
    size: int,
    nnz: int,
    compressed: bool,
    name: str,
    from_end: bool = False,
    wait: bool = False,
) -> Axis:
    """`name` is what an error calls the dimension. With `from_end`, negative ids count from the end.

    On a GPU, bad indices fail a device-side assertion, unless the host is to `wait` and raise.
    """
    axes = indices.__dict__.get(_AXES)
    if axes and runs_cpp(indices) and (axis := axes.get((size, nnz, compressed, None))):  # it has no streams
        return axis  # type: ignore[no-any-return]
    device = indices.device
    if axes is not None and _DERIVED in axes:
        vars(given := PreparedAxis(indices, size, nnz, device, compressed)).update(axes[_DERIVED])
        return given
    if axes is not None and (axis := axes.get(kind := _kind(size, nnz, compressed, device))):
        # What a capture derives is written only by a replay.
        return Axis(axis.stored, size, nnz, device, compressed) if streams.is_capturing(device) else axis
    if axes is None and not runs_triton(device):
        return _copy_of(indices, size, nnz, compressed, name, from_end)
    axis = checked_axis(indices, size, nnz, compressed, name, from_end, wait)
    return axis if axes is None or streams.is_capturing(device) else axes.setdefault(kind, axis)


def axes_of(
    indices: Sequence[Tensor], sizes: Sequence[int], compressed: int | None, wait: bool = False
) -> list[Axis]:
    """One Axis for each sparse dimension; dimension `compressed` is given by offsets."""
    nnz = indices[1 if compressed == 0 else 0].numel()
    names = ("row", "column") if len(sizes) == 2 else [f"dimension {dim}" for dim in range(len(sizes))]
    return [
        axis_of(tensor, size, nnz, dim == compressed, name, wait=wait)
        for dim, (tensor, size, name) in enumerate(zip(indices, sizes, names, strict=True))
    ]
