"""Errors for bad input, each also a RuntimeError as in stock PyTorch, and warnings about the machine."""

import warnings

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"sparse_dispatch: {message}", stacklevel=2)


class PatternError(ValueError, RuntimeError):
    """The indices of a sparse tensor do not describe one."""


class IndexRangeError(PatternError, IndexError):
    """An index lies outside its dimension."""


class OperandError(ValueError, RuntimeError):
    """The shapes, dtypes or devices of an operation's operands do not fit together."""


class SizeError(MemoryError, RuntimeError):
    """A result would not fit in memory, or has more elements than 64 bits can count."""
