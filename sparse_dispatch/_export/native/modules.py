"""A second import of `lowering`, with the substitutes in it.

Python's `len` and `int` cannot return a symbol, so the launchers need other builtins to be recorded. A copy
gives them those at no cost to eager calls, and leaves the real modules and their caches alone.
"""

import ast
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from sparse_dispatch import lowering
from sparse_dispatch._export.native import substitutes

_PREFIX = f"{lowering.__name__}."
_SHARED = ("errors", "ir", "sources")  # they never see a symbol
_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.LShift: "lshift"}
_copies: dict[str, ModuleType] = {}
_lock = threading.RLock()


class _ForSymbols(ast.NodeTransformer):
    """A symbol has no `bit_length` and no digits to group. On torch 2.11, some of its arithmetic fails."""

    def visit_BinOp(self, operation: ast.BinOp) -> ast.AST:
        self.generic_visit(operation)
        if (name := _ARITHMETIC.get(type(operation.op))) is None:
            return operation
        arguments = [ast.Constant(name), operation.left, operation.right]
        return ast.copy_location(ast.Call(ast.Name("arithmetic", ast.Load()), arguments, []), operation)

    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "bit_length":
            return ast.Call(ast.Name("bit_length", ast.Load()), [call.func.value], [])
        return call

    def visit_FormattedValue(self, value: ast.FormattedValue) -> ast.AST:
        if value.format_spec and ast.unparse(value.format_spec) == "f','":
            value.format_spec = None
        return self.generic_visit(value)


class _Overlaid:
    def __init__(self, module: ModuleType, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    if not f"{name}.".startswith(_PREFIX):
        module = __import__(name, scope, local, names, level)
        attributes = {**substitutes.ATTRIBUTES, "importlib": {"import_module": copy_of}}.get(module.__name__)
        return _Overlaid(module, attributes) if attributes else module
    module = copy_of(name)
    for missing in (x for x in names if not hasattr(module, x)):
        setattr(module, missing, copy_of(f"{name}.{missing}"))
    return module


def copy_of(name: str) -> ModuleType:
    real, short = importlib.import_module(name), name.removeprefix(_PREFIX)
    if short.partition(".")[0] in _SHARED:
        return real
    with _lock:
        if name not in _copies:
            module, file = ModuleType(name), str(real.__file__)
            vars(module).update(
                __builtins__=substitutes.BUILTINS | {"__import__": _import},
                __package__=real.__package__,
                __file__=file,
            )
            tree = ast.fix_missing_locations(_ForSymbols().visit(ast.parse(Path(file).read_bytes())))
            if not hasattr(real, "__path__"):  # a package only imports its modules
                exec(compile(tree, file, "exec"), vars(module))
            _substitute(module, short)
            _copies[name] = module
        return _copies[name]


def _substitute(module: Any, short: str) -> None:
    for name, value in substitutes.REPLACED.get(short, {}).items():
        getattr(module, name)  # so that a name which has changed is noticed
        setattr(module, name, value)
    for name, wrap in substitutes.WRAPPED.get(short, {}).items():
        setattr(module, name, wrap(getattr(module, name)))
    if short.startswith("kernels.cpu.") and hasattr(module, "reference"):
        module.reference = substitutes.Reference(module.reference)


def implementation_of(name: str) -> Callable[..., Any] | None:
    for module in [x for x in sys.modules if x.startswith(f"{_PREFIX}primitives.")]:
        copy_of(module)
    return substitutes.IMPLEMENTATIONS.get(name)
