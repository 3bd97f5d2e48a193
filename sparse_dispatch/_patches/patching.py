"""Applies one feature of the manifest: once, under a lock, and only if all of its targets fit."""

import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from sparse_dispatch._patches.manifest import Feature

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


def patch(feature: Feature, edits: Callable[[], Iterable[Edit]] = tuple) -> bool:
    """Whether the feature fits. If not, the first call warns, and nothing is changed."""
    with _lock:
        if feature.name in _fits:
            return _fits[feature.name]
        changed = next(filter(_has_changed, (*feature.targets, *feature.reads, *feature.adds)), None)
        for owner, name, value in [] if changed else list(edits()):
            if isinstance(owner, dict):
                owner[name] = value
            else:
                setattr(owner, name, value)
        _fits[feature.name] = changed is None
    if changed:
        warnings.warn(
            f"sparse_dispatch: {feature.name} is not supported on torch {torch.__version__}, where "
            f"{changed.partition('(')[0].replace(':', '.')} has changed. {feature.otherwise}",
            stacklevel=2,
        )
    return changed is None
