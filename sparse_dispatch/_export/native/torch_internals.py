"""The private torch APIs with which operators are recorded."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily
from torch.utils._sympy.numbers import int_oo

from sparse_dispatch._export.native.expressions import Unrecordable

__all__ = ["Symbols", "TorchDispatchMode", "arguments_in_order", "operator_name", "unrecorded_list", "writes"]


class Symbols(ShapeEnv):
    """Integers with no example values. `branch` decides conditions on them, and `require` enforces one."""

    # torch has a general answer for most of its own questions, but not for those about slices.
    is_exact = False

    def __init__(self, branch: Callable[[Any], bool], require: Callable[[Any], None]) -> None:
        super().__init__()
        self._branch, self._require = branch, require

    def new(self, least: int | None = None) -> torch.SymInt:
        number: torch.SymInt = self.create_unbacked_symint()
        self._constrain_range(number.node.expr, -int_oo if least is None else least, int_oo)
        return number

    def known(self, condition: Any) -> Any:
        return self._maybe_evaluate_static(self.simplify(condition))

    def evaluate_expr(self, condition: Any, *_: Any, fallback_value: Any = None, **options: Any) -> Any:  # type: ignore[override]
        if (known := self.known(condition)) is not None:
            return known
        if fallback_value is not None and not self.is_exact:
            return fallback_value
        if not (condition.is_Relational or condition.is_Boolean):
            raise Unrecordable("it needs the value of a size that is dynamic, such as a width")
        taken = self._branch(self.simplify(condition))
        self._assume(condition if taken else sympy.Not(condition))
        return sympy.true if taken else sympy.false

    def _assume(self, condition: Any) -> None:
        for part in condition.args if isinstance(condition, sympy.And) else [condition]:
            super().guard_or_defer_runtime_assert(part, "")

    def guard_or_defer_runtime_assert(self, condition: Any, *_: Any, **options: Any) -> bool:  # type: ignore[override]
        if (known := self.known(condition)) is not None:
            return bool(known)
        self._require(self.simplify(condition))
        self._assume(condition)
        return True

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        mode = FakeTensorMode(shape_env=self)
        mode.cache_enabled = False  # an answer from the cache would skip the branches
        with _disable_current_modes(), mode, torch.no_grad():
            yield


def operator_name(operator: Any) -> tuple[str, str]:
    return operator._schema.name, operator._schema.overload_name


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def arguments_in_order(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """With the defaults."""
    return [*args, *(kwargs.get(x.name, x.default_value) for x in operator._schema.arguments[len(args) :])]


def unrecorded_list(length: Any, dtype: torch.dtype) -> torch.Tensor:
    """A fake one, of which the innermost dispatch mode does not learn."""
    with _pop_mode_temporarily():
        return torch.empty(length, dtype=dtype)
