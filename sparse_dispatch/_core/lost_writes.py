"""Warns when a slice is written to and then dropped unread, since its source was probably meant."""

import sys
import warnings

from torch import Tensor

from sparse_dispatch._core.fallback import users_stack_level
from sparse_dispatch._core.pattern import Pattern
from sparse_dispatch._core.tensor import Contents

LOST_WRITE = (
    "a slice, selection or diagonal of a sparse tensor was changed in place and never read. It is a copy, so "
    "its source did not change; write to the source with a[...] = x, as in a[i] *= 2 or a[i, j] = 1, or with "
    "fill_diagonal_"
)


class _Unread:
    """Holds the entries until somebody asks for them."""

    def __init__(self, pattern: Pattern, values: Tensor) -> None:
        self._entries, self._was_read = (pattern, values), False
        frame = sys._getframe(users_stack_level() - 1)
        self._file, self._line, self._globals = frame.f_code.co_filename, frame.f_lineno, frame.f_globals

    def __call__(self) -> tuple[Pattern, Tensor]:
        self._was_read = True
        return self._entries

    def __del__(self) -> None:
        if not (self._was_read or sys.is_finalizing()):
            module, seen = self._globals.get("__name__"), self._globals.setdefault("__warningregistry__", {})
            warnings.warn_explicit(LOST_WRITE, UserWarning, self._file, self._line, module, seen)


def expect_read(contents: Contents) -> None:
    contents.pending = _Unread(contents.pattern, contents.values)
    del contents.pattern, contents.values
