"""Teaches `torch.utils.flop_counter` our operators, when it is imported.

Importing it here would import Triton, which is slow, and which reads its settings only once.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from sparse_dispatch.lowering.cost.formula import FORMULAS, Cost, streaming
from sparse_dispatch.lowering.torch_internals import outside_every_mode

_NAME = "torch.utils.flop_counter"


def _counting(formula: Callable[..., Cost]) -> Callable[..., Any]:
    def count(*arguments: Any, out_val: Any = None) -> Any:
        with outside_every_mode():
            return formula(out_val, *arguments).flops

    return count


def _register(module: ModuleType) -> None:
    for operator, formula in FORMULAS.items():
        if formula.__wrapped__ is not streaming:  # type: ignore[attr-defined]
            module.flop_registry.setdefault(operator.overloadpacket, _counting(formula))


class _AfterImport:
    """A finder that finds nothing by itself, and leaves once the module is loaded."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _NAME or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    """Once every operator is defined."""
    if module := sys.modules.get(_NAME):
        _register(module)
    else:
        sys.meta_path.insert(0, _AfterImport())
