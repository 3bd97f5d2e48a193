"""What happens when an operation has no sparse rule: a warning, or an error under `strict()`."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from sparse_dispatch._core.entries import to_dense
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import InheritedVar, is_traced, leaves, map_instances, surely

DENSE_LIMIT_BYTES = 2 << 30


class FallbackWarning(UserWarning):
    """An operation had no sparse rule, and ran on a dense copy or on stock sparse tensors."""


class FallbackError(RuntimeError):
    """An operation had no sparse rule, and was not allowed to fall back."""


class NotTraceable(NotImplementedError):
    """Raised while a graph is traced, for work that only eager mode can do. The graph breaks there."""


class Fallback(NamedTuple):
    operation: str
    route: str


_is_strict = InheritedVar[bool]("strict")
_traced_fallbacks: ContextVar[list[Fallback] | None] = ContextVar("traced_fallbacks", default=None)
_listener = InheritedVar[Callable[[Fallback], None]]("fallback_listener")
_warned: set[str] = set()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Within this context, an operation that would fall back raises FallbackError instead."""
    with _is_strict.set_to(True):
        yield


@contextlib.contextmanager
def collect_traced_fallbacks() -> Iterator[list[Fallback]]:
    """A compiled graph announces its fallbacks when it runs, since `strict()` may differ by then."""
    found: list[Fallback] = []
    token = _traced_fallbacks.set(found)
    try:
        yield found
    finally:
        _traced_fallbacks.reset(token)


@contextlib.contextmanager
def listening(listener: Callable[[Fallback], None]) -> Iterator[None]:
    """For `explain`: it gets each fallback, in place of the warning or the error."""
    with _listener.set_to(listener):
        yield


def users_stack_level() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "sparse_dispatch",
        "torch",
    ):
        frame, level = frame.f_back, level + 1
    return level


def announce(fallback: Fallback) -> None:
    if listener := _listener.get():
        return listener(fallback)
    operation, route = fallback
    problem = f"{operation}: there is no sparse rule for these arguments"
    if _is_strict.get():
        raise FallbackError(f"{problem}, and strict() forbids falling back to {route}")
    if operation not in _warned:
        warnings.warn(
            f"{problem}, so it falls back to {route}", FallbackWarning, stacklevel=users_stack_level()
        )
        _warned.add(operation)


def report(fallback: Fallback, operands: list[SparseTensor]) -> None:
    """Announces it now, or when the graph that is being traced runs."""
    if not any(is_traced(a._stored) for a in operands):
        announce(fallback)
    elif (found := _traced_fallbacks.get()) is not None:
        found.append(fallback)


def _sparse_operands(args: Any, kwargs: Any) -> list[SparseTensor]:
    return [x for x in leaves((args, kwargs)) if isinstance(x, SparseTensor)]


def on_dense(name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    operands = _sparse_operands(args, kwargs)
    for a in operands:
        size = a.numel() * a.element_size()
        if surely(size > DENSE_LIMIT_BYTES):
            raise FallbackError(
                f"{name}: there is no sparse rule for these arguments, and a dense copy of shape "
                f"{tuple(map(int, a.shape))} would take {int(size) / 2**30:,.1f} GiB, above the limit of "
                f"{DENSE_LIMIT_BYTES >> 30} GiB; call to_dense() yourself if that is what you want"
            )
    report(Fallback(name, "a dense copy"), operands)
    args, kwargs = map_instances(SparseTensor, to_dense, (args, kwargs))
    return func(*args, **kwargs)


def on_stock_sparse(name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    announce(Fallback(name, "stock sparse tensors"))
    if any(is_traced(a._stored) for a in _sparse_operands(args, kwargs)):
        raise NotTraceable(f"{name} has no sparse rule for these arguments")
    args, kwargs = map_instances(SparseTensor, unwrap_tensor, (args, kwargs))
    return map_instances(Tensor, wrap_tensor, func(*args, **kwargs))
