"""Adapts a module that would be slow to import here, if and when the program imports it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Finder(importlib.abc.MetaPathFinder):
    """It finds nothing by itself, and leaves once the module is loaded."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], object]) -> None:
        self._name, self._adapt, self._is_asking = name, adapt, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                self._adapt(module)
                sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

            spec.loader.exec_module = execute_and_adapt
        return spec


def after_import(name: str, adapt: Callable[[ModuleType], object]) -> None:
    if module := sys.modules.get(name):
        adapt(module)
    elif not any(isinstance(finder, _Finder) and finder._name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(name, adapt))
