"""Errors for bad input. Each is also a RuntimeError, which is what stock PyTorch raises."""


class PatternError(ValueError, RuntimeError):
    """The indices of a sparse tensor do not describe one."""


class IndexRangeError(PatternError, IndexError):
    """An index lies outside its dimension."""


class OperandError(ValueError, RuntimeError):
    """The shapes, dtypes or devices of an operation's operands do not fit together."""


class SizeError(MemoryError, RuntimeError):
    """A result would not fit in memory, or has more elements than 64 bits can count."""
