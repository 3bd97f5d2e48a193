"""What happens when an operation has no sparse rule.

A function that is written in Python runs as it is, through the rules. Any other runs on stock's sparse
kernel if there is one, or else on a dense copy, with a warning, or with an error under `strict()`. Stock's
composite operators are never tried, as some give wrong results: `torch.fill` fills only the stored entries.
"""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.entries import coalesced, to_dense
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.errors import OperandError
from sparse_dispatch.lowering.torch_internals import (
    InheritedVar,
    has_sparse_kernel,
    ignoring_overrides,
    is_readable,
    is_traced,
    leaves,
    map_instances,
    surely,
)

DENSE_LIMIT_BYTES = 2 << 30
_STOCK = "stock sparse tensors"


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
_entered: ContextVar[tuple[str, ...]] = ContextVar("entered_functions", default=())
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


def _outermost(name: str) -> str:
    """The function that the user called."""
    return (*_entered.get(), name)[0]


def report(fallback: Fallback, operands: list[SparseTensor]) -> None:
    """Announces it now, or when the graph that is being traced runs."""
    fallback = fallback._replace(operation=_outermost(fallback.operation))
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
                f"{_outermost(name)}: there is no sparse rule for these arguments, and a dense copy of shape "
                f"{tuple(map(int, a.shape))} would take {int(size) / 2**30:,.1f} GiB, above the limit of "
                f"{DENSE_LIMIT_BYTES >> 30} GiB; call to_dense() yourself if that is what you want"
            )
    report(Fallback(name, "a dense copy"), operands)
    args, kwargs = map_instances(SparseTensor, to_dense, (args, kwargs))
    return func(*args, **kwargs)


def on_stock_sparse(name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    announce(Fallback(name, _STOCK))
    if any(is_traced(a._stored) for a in _sparse_operands(args, kwargs)):
        raise NotTraceable(f"{name} has no sparse rule for these arguments")
    args, kwargs = map_instances(SparseTensor, unwrap_tensor, (args, kwargs))
    return map_instances(Tensor, wrap_tensor, func(*args, **kwargs))


def _try_stock_sparse(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NotImplemented if stock has no kernel for these, or no derivative where one is needed."""

    def run(args: Any, kwargs: Any) -> Any:
        args, kwargs = map_instances(SparseTensor, lambda a: unwrap_tensor(coalesced(a)), (args, kwargs))
        return map_instances(Tensor, wrap_tensor, func(*args, **kwargs))

    try:
        with warnings.catch_warnings(action="ignore"):
            if any(isinstance(x, Tensor) and tracks_gradient(x) for x in leaves((args, kwargs))):
                twins = map_instances(
                    Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs)
                )
                results = [y for y in leaves(run(*twins)) if isinstance(y, Tensor) and y.requires_grad]
                sum(y.sum().real for y in results).backward()  # type: ignore[union-attr]
            return run(args, kwargs)
    except Exception:  # each operator refuses in its own way, and a real mistake shows on the dense copy too
        return NotImplemented


def on_anything(name: str, func: Callable[..., Any], args: Any, kwargs: Any, writes: bool) -> Any:
    """`writes` says that it changes a dense operand, and so must run only once."""
    operands = _sparse_operands(args, kwargs)
    if not writes and inspect.isfunction(func) and name not in _entered.get():
        token = _entered.set((*_entered.get(), name))
        try:
            return ignoring_overrides(func)(*args, **kwargs)
        except (NotImplementedError, OperandError):  # as when it writes to a copy of its operand
            pass
        finally:
            _entered.reset(token)
    elif not writes and has_sparse_kernel(name) and all(is_readable(a._stored) for a in operands):
        result = _try_stock_sparse(func, args, kwargs)
        if result is not NotImplemented:
            report(Fallback(name, _STOCK), operands)
            return result
    return on_dense(name, func, args, kwargs)
