"""Adapts a module that would be slow to import here, if and when the program imports it."""

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

_lock = threading.Lock()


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
                if module.__name__ == name:  # a zip file has one loader for all of its modules
                    with _lock:  # a new list, as an import in another thread may be going through the old one
                        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                    self._adapt(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def after_import(name: str, adapt: Callable[[ModuleType], object]) -> None:
    if sys.modules.get(name):
        adapt(importlib.import_module(name))  # which waits if another thread is still importing it
        return
    with _lock:
        if not any(isinstance(finder, _Finder) and finder._name == name for finder in sys.meta_path):
            sys.meta_path.insert(0, _Finder(name, adapt))
