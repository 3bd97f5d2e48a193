"""From pointwise ATen nodes to expressions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sparse_dispatch.lowering.dtypes import HALF, name_of
from sparse_dispatch.lowering.ir.expressions import Expressions, Term
from sparse_dispatch.lowering.ir.program import ITSELF, text_of

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type


def _same_name(name: str) -> Callable[..., Term]:
    return lambda emit, *arguments: emit(name, *arguments)


def _scaling_second(name: str) -> Callable[..., Term]:
    return lambda emit, a, b, alpha=1.0: emit(name, a, b if alpha == 1 else emit("mul", b, alpha))


_DIRECT = """mul div neg abs relu maximum minimum eq ne lt le gt ge where
exp expm1 log log1p erf tanh sqrt sigmoid sin cos"""

# Inductor has by now decomposed the activations and their derivatives into these.
_TRANSLATIONS: dict[Any, Callable[..., Term]] = {
    **{getattr(aten, name): _same_name(name) for name in _DIRECT.split()},
    aten.add: _scaling_second("add"),
    aten.sub: _scaling_second("sub"),
    aten.clamp_min: _same_name("maximum"),
    aten.clamp_max: _same_name("minimum"),
    aten.reciprocal: lambda emit, a: emit("div", 1.0, a),
    aten.rsqrt: lambda emit, a: emit("div", 1.0, emit("sqrt", a)),
    aten.logical_not: lambda emit, a: emit("eq", a, 0.0),
    aten.logical_and: lambda emit, a, b: emit("mul", emit("ne", a, 0.0), emit("ne", b, 0.0)),
    aten.logical_or: lambda emit, a, b: emit("maximum", emit("ne", a, 0.0), emit("ne", b, 0.0)),
}
_TRUTH_VALUED = {
    getattr(aten, name)
    for name in ["eq", "ne", "lt", "le", "gt", "ge", "logical_not", "logical_and", "logical_or"]
}


def operation_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


_POWERS: dict[Any, Callable[..., Term]] = {
    2: lambda emit, a: emit("mul", a, a),
    0.5: _same_name("sqrt"),
    -0.5: _TRANSLATIONS[aten.rsqrt],
    -1: _TRANSLATIONS[aten.reciprocal],
    1: lambda emit, a: emit("mul", a, 1.0),
    3: lambda emit, a: emit("mul", emit("mul", a, a), a),
}


def _is_power(node: Node) -> bool:
    return node.target is aten.pow.Tensor_Scalar and node.args[1] in _POWERS


def compares(node: Node) -> bool:
    return operation_of(node) in _TRUTH_VALUED


def translate(node: Node, emit: Callable[..., Any], argument: Callable[[Any], Any]) -> Any:
    """Of any node that `can_translate` but a cast."""
    if _is_power(node):
        return _POWERS[node.args[1]](emit, argument(node.args[0]))
    keywords = {name: argument(x) for name, x in node.kwargs.items()}
    return _TRANSLATIONS[operation_of(node)](emit, *map(argument, node.args), **keywords)


def constant_of(x: Any) -> float | None:
    """The number that an argument holds everywhere, if the graph shows it."""
    if isinstance(x, bool | int | float):
        return float(x)
    if isinstance(x, Node) and x.target in (aten.full.default, aten.scalar_tensor.default):
        value, dtype = x.args[-1], x.meta["val"].dtype
        if isinstance(value, bool | int | float) and (value in (0, 1) or dtype not in (*HALF, torch.bool)):
            return float(value)
    is_zeroth_power = isinstance(x, Node) and x.target is aten.pow.Tensor_Scalar and x.args[1] == 0
    return 1.0 if is_zeroth_power else None  # as in the second derivative of a square


def can_translate(node: Node, acc: torch.dtype, moves_numbers: bool = False) -> bool:
    """Whether computing this node in `acc` gives what ATen would. It may read a 0-D tensor on the CPU."""
    operation, result = operation_of(node), node.meta.get("val")
    if not isinstance(result, Tensor) or set(node.kwargs) - {"alpha"}:
        return False
    computable = (acc, torch.float32, *HALF)
    tensors = [n.meta.get("val") for n in node.all_input_nodes]
    if not all(isinstance(t, Tensor) and t.dtype in (*computable, torch.bool) for t in tensors):
        return False
    if not moves_numbers and any(t.device != result.device for t in tensors):  # type: ignore[union-attr]
        return False  # the kernel's own copy of such a number would make the host wait
    if operation is CAST:
        return result.dtype in (*computable, torch.float64)
    if not all(isinstance(x, Node | int | float) for x in (*node.args, *node.kwargs.values())):
        return False
    if operation in _TRUTH_VALUED:
        # ATen rounds a number to the tensor's dtype before it compares them.
        numbers = [x for x in node.args if not isinstance(x, Node)]
        return all(x == 0 for x in numbers) or all(t.dtype == acc for t in tensors)  # type: ignore[union-attr]
    return (operation in _TRANSLATIONS or _is_power(node)) and result.dtype in computable


class EpilogueBuilder:
    """Starts from the node whose sums are `acc`."""

    def __init__(self, root: Node, acc: torch.dtype) -> None:
        self.acc, self._expressions = acc, Expressions()
        self.operands: list[Node] = []
        self._values: dict[Node, Term] = {root: self._expressions.load("acc")}
        self._unrounded: set[Node] = set()

    def _argument(self, x: Any) -> Term:
        if x in self._unrounded:
            return self._expressions.apply(f"to_{name_of(x.meta['val'].dtype)}", self._values[x])
        if x not in self._values:
            if (constant := constant_of(x)) is not None:
                return constant
            self._values[x] = self._expressions.load(f"x{len(self.operands)}")
            self.operands.append(x)
        return self._values[x]

    def add(self, node: Node) -> None:
        if operation_of(node) is CAST:
            self._values[node] = self._argument(node.args[0])
            # A store rounds by itself, so the cast needs a step only if its result is computed with.
            if node.meta["val"].dtype in {torch.float32, *HALF} - {self.acc}:
                self._unrounded.add(node)
        else:
            self._values[node] = translate(node, self._expressions.apply, self._argument)

    def finish(self, results: list[Node]) -> str:
        return text_of(
            [(ITSELF, [self._values[node]]) for node in results], lambda x: x.load and x.load.source
        )
