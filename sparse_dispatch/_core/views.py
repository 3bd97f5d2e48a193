"""Transposes and reshapes that stay one with the tensor that they were taken from.

Note [Views]
A view holds the entries of a root, rearranged by steps that can be undone. Its contents compare themselves
with the root's whenever they are read, and are derived again if those were replaced. A write goes the other
way: `inplace.py` undoes the steps, and stores the result in the root.

Autograd cannot be asked so late, because `requires_grad` and `grad_fn` are read in C++. So a view also knows
its base, the tensor whose history it shares, and a write renews the history of the base and of its live
views. `detach()` shares the contents but has no base.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparse_dispatch._core.entries import from_entries, in_format
from sparse_dispatch._core.layout import Format
from sparse_dispatch._core.listing import with_sparse_dims
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import Contents, SparseTensor
from sparse_dispatch.lowering.torch_internals import is_transformed, storage_of, version_of


class Step:
    """One rearrangement of a tensor's entries. Both directions are differentiable."""

    def apply(self, a: SparseTensor) -> Tensor:
        raise NotImplementedError

    def undo(self, a: SparseTensor) -> Tensor:
        raise NotImplementedError

    def after(self, earlier: "Step") -> tuple["Step", ...]:
        """Both, as one if possible, so that `a = a.t()` in a loop does not pile up steps."""
        return earlier, self


def share_memory(a: Tensor, b: Tensor) -> bool:
    return a is b or (not (is_transformed(a) or is_transformed(b)) and storage_of(a) == storage_of(b))


def _as_sparse(x: Tensor) -> SparseTensor:
    """A reshape to no dimensions gives a dense tensor."""
    return x if isinstance(x, SparseTensor) else from_entries(Format(), (), (), x[None])


def stored_like(a: SparseTensor, pattern: Pattern) -> SparseTensor:
    return in_format(with_sparse_dims(a, len(pattern.shape)), pattern.format)


class ViewContents(Contents):
    def __init__(self, root: Contents, steps: tuple[Step, ...], pattern: Pattern, values: Tensor) -> None:
        self._root, self._steps = root, steps
        self.hold(pattern, values)

    def hold(self, pattern: Pattern, values: Tensor) -> None:
        """They are what the root holds now."""
        root = self._root
        self._pattern, self._values = pattern, values
        self._root_pattern, self._root_values = root.pattern, root.values
        self._is_shared = share_memory(values, root.values)
        self._root_version = None if self._is_shared else version_of(root.values)

    def update(self) -> None:
        root = self._root
        if root.values is self._root_values and root.pattern is self._root_pattern:  # noqa: SIM102
            if self._is_shared or self._root_version == version_of(root.values):
                return
        current = self.from_root(SparseTensor._holding(root))._contents
        self.hold(current.pattern, current.values)

    @property
    def root(self) -> Contents:
        return self._root

    @property
    def shares_values(self) -> bool:
        self.update()
        return self._is_shared

    @property
    def pattern(self) -> Pattern:
        self.update()
        return self._pattern

    @pattern.setter
    def pattern(self, pattern: Pattern) -> None:
        self._pattern = pattern

    @property
    def values(self) -> Tensor:
        self.update()
        return self._values

    @values.setter
    def values(self, values: Tensor) -> None:
        """Ends the view, as when an optimizer coalesces a parameter that was made from one."""
        self.__dict__ = {"pattern": self._pattern, "values": values}
        self.__class__ = Contents  # type: ignore[assignment]

    def from_root(self, a: SparseTensor) -> SparseTensor:
        for step in self._steps:
            a = _as_sparse(step.apply(a))
        return stored_like(a, self._pattern)

    def to_root(self, a: SparseTensor) -> SparseTensor:
        for step in reversed(self._steps):
            a = _as_sparse(step.undo(a))
        return stored_like(a, self._root.pattern)


class Link(NamedTuple):
    base: SparseTensor
    has_history: bool  # false for a view that was taken under no_grad

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """The copy of a view is none."""


def link_of(a: SparseTensor) -> Link | None:
    """None if `a` is no view, or if it or its base was given other data."""
    link: Link | None = a._link
    return link if link and link.base._contents.root is a._contents.root else None


def as_view(result: Tensor, source: SparseTensor, step: Step) -> Any:
    """Makes `result`, which is new and equals step.apply(source), a view."""
    if not isinstance(result, SparseTensor):
        return result
    contents, own, steps = source._contents, result._contents, (step,)
    if isinstance(contents, ViewContents):
        steps = (*contents._steps[:-1], *step.after(contents._steps[-1]))  # type: ignore[assignment]
    root = contents.root
    result._contents = ViewContents(root, steps, own.pattern, own.values)
    base, has_history = link_of(source) or (source, True)
    result._link = Link(base, has_history and torch.is_grad_enabled())
    if root.views is None:
        root.views = weakref.WeakValueDictionary()
    root.views[id(result)] = result
    return result


def live_views(root: Contents) -> list[SparseTensor]:
    return [view for view in root.views.values() if view._contents.root is root] if root.views else []
