"""The subclass. `dispatch.py` gives it its hooks, which lead to the operators in `_rules/`."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sparse_dispatch._core.layout import COO, CSR, NAMES
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch.lowering.limits import require_countable
from sparse_dispatch.lowering.torch_internals import (
    compiler_is_tracing,
    is_traced,
    make_wrapper,
)

_shows_layouts = ContextVar("shows_layouts", default=False)


@contextlib.contextmanager
def showing_layouts() -> Iterator[None]:
    """For a trace that runs the model's own Python, which may ask a traced tensor for its layout."""
    token = _shows_layouts.set(True)
    try:
        yield
    finally:
        _shows_layouts.reset(token)


class Contents:
    """Shared by a tensor and its `detach()`, so that both see an in-place change of the pattern."""

    is_graph_input = False  # whether it holds the memory that a graph was given
    has_fixed_pattern = False  # for an input whose new entries could not be stored after the call
    is_table_gradient = False
    is_selection = False  # a copy, where a dense tensor would give a view
    views: "WeakValueDictionary[int, SparseTensor] | None" = None  # see Note [Views]
    writes = 0
    stored_in: int | None = None  # a backward pass; see Note [Stored gradients]
    broadcast_from: Any = None  # see Note [Broadcasts in graphs]
    # Computes the pattern and the values when either is first read; see Note [Pending gradients].
    pending: Callable[[], tuple[Pattern, Tensor]] | None = None

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self.pattern = pattern
        self.values = values  # nnz x the dense dimensions; never requires grad

    @property
    def root(self) -> "Contents":
        return self

    @property
    def shares_values(self) -> bool:
        """With the root."""
        return True

    def from_root(self, a: "SparseTensor") -> "SparseTensor":
        return a

    def to_root(self, a: "SparseTensor") -> "SparseTensor":
        return a

    @staticmethod
    def deferred(pending: Callable[[], tuple[Pattern, Tensor]]) -> "Contents":
        contents = Contents.__new__(Contents)
        contents.defer(pending)
        return contents

    def defer(self, pending: Callable[[], tuple[Pattern, Tensor]]) -> None:
        self.__dict__ = {"pending": pending, "is_table_gradient": True}

    def __getattr__(self, name: str) -> Any:
        if name not in ("pattern", "values") or self.pending is None:
            raise AttributeError(name)
        self.pattern, self.values = self.pending()
        self.pending = None
        return getattr(self, name)


class _HiddenOnTableGradients:
    """A method that they lack under Dynamo, which needs the `.grad` of a plain input to be plain."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, a: "SparseTensor | None", owner: type) -> Any:
        if a is not None and a._contents.is_table_gradient and compiler_is_tracing():
            raise AttributeError(self._method.__name__)
        return self._method.__get__(a, owner)


class SparseTensor(Tensor):
    """A sparse tensor on which ordinary torch functions work, with sparse gradients. `wrap` makes one.

    It reports its sparse layout to Python, and is strided to torch's C++ core.
    """

    _contents: Contents
    _by_rule: Callable[..., Any]
    _unread: Any = None  # in place of the contents; see UnreadGradients
    _link: Any = None  # see Note [Views]
    # The stored values, and the same with their history; see Note [Gradients of values].
    _traced_values: tuple[Tensor, Tensor] | None = None
    # In a state dict, and on copies of those and of parameters, so that their file loads where this package
    # is not installed. Putting a native tensor in a state dict instead would break `deepcopy`.
    _is_saved_natively = False
    # A distributed checkpoint saves a copy, and loads it with `copy_`, which refuses a native sparse source.
    _may_load_into_dense = False

    def __new__(cls, *args: Any, **kwargs: Any) -> "SparseTensor":
        raise TypeError("SparseTensor cannot be called; use sparse_dispatch.wrap(tensor)")

    @staticmethod
    def _holding(contents: Contents) -> "SparseTensor":
        """Knows nothing of autograd: rules use `from_values`."""
        shape = (*contents.pattern.shape, *contents.values.shape[1:])
        try:
            tensor = make_wrapper(SparseTensor, shape, contents.values.dtype, contents.values.device)
        except (RuntimeError, TypeError):
            require_countable(shape)
            raise
        tensor._contents = contents
        return tensor

    @property
    def _pattern(self) -> Pattern:
        return self._contents.pattern

    @property
    def _stored(self) -> Tensor:
        return self._contents.values

    @property
    def _sparse_dims(self) -> int:
        """Unlike `sparse_dim()`, it counts batch dimensions."""
        if self._contents.is_table_gradient and self._contents.pending:
            return 1
        return len(self._contents.pattern.shape)

    def _index_count(self) -> int:
        return self._pattern.index_count

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        # Dynamo and AOTAutograd refuse whatever says that it is sparse, so rules ask the pattern.
        if self._contents.is_table_gradient:  # Dynamo inspects it as the `.grad` of an input
            return torch.strided if compiler_is_tracing() else COO
        return torch.strided if is_traced(self._stored) and not _shows_layouts.get() else self._pattern.layout

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.layout == COO

    @property
    def is_sparse_csr(self) -> bool:  # type: ignore[override]
        return self.layout == CSR

    def _leaving_graph_as(self, native: bool) -> "SparseTensor":
        """What `wrap` and `unwrap` are traced as. The backend reads `native` from the graph."""
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "_contents" and self._unread:
            source, number = self._unread
            contents = vars(self).setdefault(name, source.contents(self, number))
            self._unread = None  # or it would keep the terms of all tables
            return contents
        # Flattening wants a name for each inner tensor.
        if name.startswith("_index_") and name[7:].isdigit():
            return self._pattern.index_parts[int(name[7:])]
        raise AttributeError(f"'SparseTensor' object has no attribute '{name}'")

    @_HiddenOnTableGradients
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        pattern = self._pattern
        names = [f"_index_{dim}" for dim in range(len(pattern.index_parts))]
        return ["_stored", *names], (NAMES[pattern.layout], pattern.coalesced, pattern.block, pattern.even)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: Any, size: Any, stride: Any
    ) -> "SparseTensor":
        values, parts = inner["_stored"], [inner[f"_index_{dim}"] for dim in range(len(inner) - 1)]
        pattern = Pattern.from_parts(context[0], size[: len(size) - values.dim() + 1], parts, *context[1:])
        return SparseTensor._holding(Contents(pattern, values))


SparseTensor.__module__ = "sparse_dispatch"
