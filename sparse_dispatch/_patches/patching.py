"""Applies one feature of the manifest: once, under a lock, and only if all of its targets fit."""

import functools
import inspect
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sparse_dispatch._patches.manifest import Feature
from sparse_dispatch.lowering.torch_internals import never_compiled

Function = Callable[..., Any]
# An object or a dict, the attribute or the key, and its new value.
Edit = tuple[Any, Any, Any]

_lock = threading.RLock()
_fits: dict[str, bool] = {}


def located(target: str) -> tuple[Any, str]:
    """The object that has the target, in a module that is imported already, and its name there."""
    module, _, path = target.partition("(")[0].partition(":")
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, sys.modules[module]), name


def _has_changed(target: str) -> bool:
    expected = target.partition("(")[2].rstrip(")").replace(",", " ").split()
    try:
        found = getattr(*located(target))
        return bool(expected) and list(inspect.signature(found).parameters)[: len(expected)] != expected
    except (KeyError, AttributeError, TypeError, ValueError):
        return True


def wrapping(
    feature: Feature, wrap: Callable[[Function, Function], Function], /, **ours: Function
) -> Iterator[Edit]:
    """Puts wrap(stock, ours[name]) in place of each target, by its name without leading underscores."""
    for owner, name in map(located, feature.targets):
        stock = getattr(owner, name)
        yield owner, name, wrap(stock, ours[name.lstrip("_")])


def calling(stock: Function, ours: Function) -> Function:
    """Ours gets the stock function, and then its arguments."""
    return functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


def _apply(feature: Feature, edits: Callable[[], Iterable[Edit]]) -> str | None:
    """Why it does not fit, in which case nothing is changed."""
    for target in filter(_has_changed, (*feature.targets, *feature.reads, *feature.adds)):
        return f"{target.partition('(')[0].replace(':', '.')} has changed"
    try:
        planned = list(edits())
    except (AttributeError, KeyError, TypeError) as error:  # a change that no signature shows
        return f"its internals have changed ({error!r})"
    for owner, name, value in planned:
        if isinstance(owner, dict):
            owner[name] = value
        else:
            setattr(owner, name, value)
    return None


def _forward(*args: Any, _ours: Function, _stock: Function, **kwargs: Any) -> Any:
    """It runs with the globals of the function that it replaces, so it gets all else as defaults."""
    return _ours(_stock, *args, **kwargs)


never_compiled(_forward, below=False)


def swapping_code(function: Any, ours: Function) -> Iterator[Edit]:
    """Like `calling`, but in place: old references follow, and tables keyed by the function still find it."""
    stock = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    stock.__kwdefaults__, stock.__annotations__ = function.__kwdefaults__, function.__annotations__
    yield function, "__wrapped__", stock  # for its signature, and the source that TorchScript reads
    yield function, "__kwdefaults__", {**(function.__kwdefaults__ or {}), "_ours": ours, "_stock": stock}
    yield function, "__code__", _forward.__code__


def patch(feature: Feature, edits: Callable[[], Iterable[Edit]] = tuple) -> bool:
    """Whether the feature fits. If not, the first call warns, and nothing is changed.

    `edits` must import nothing: another thread may be waiting for the lock from within an import.
    """
    with _lock:
        if feature.name in _fits:
            return _fits[feature.name]
        problem = _apply(feature, edits)
        _fits[feature.name] = problem is None
    if problem:  # last, as a filter may make it an error
        package = re.split("[.:]", (*feature.targets, *feature.adds)[0])[0]
        warnings.warn(
            f"sparse_dispatch: {feature.name} is not supported with this version of {package}, where "
            f"{problem}. {feature.otherwise}",
            stacklevel=2,
        )
    return problem is None
