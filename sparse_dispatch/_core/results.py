"""Keeps results from sharing indices that the user may write to; see Note [Owned and borrowed indices]."""

from collections.abc import Iterable, Sequence
from typing import Any

from sparse_dispatch._core.pattern import Pattern, current_call
from sparse_dispatch._core.registry import Rule
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._core.views import share_memory
from sparse_dispatch.lowering.torch_internals import is_readable


def _is_view(a: SparseTensor, operands: Iterable[Any]) -> bool:
    values = a._stored
    for x in operands if is_readable(values) else ():
        if isinstance(x, list | tuple) and _is_view(a, x):
            return True
        if isinstance(x, SparseTensor) and not x._contents.pending and share_memory(values, x._stored):
            return True
    return False


def own_pattern(a: SparseTensor, operands: Iterable[Any]) -> None:
    """A view shares the values of an operand, and follows its indices too."""
    if not a._contents.pending and not (a._pattern.borrowed and _is_view(a, operands)):
        a._contents.pattern = a._pattern.owned()


def run_rule(rule: Rule, operands: Sequence[Any], options: dict[str, Any], keeps_result: bool = True) -> Any:
    call = current_call.set(object())
    try:
        result = rule(*operands, **options)
        for x in (result if isinstance(result, tuple | list) else [result]) if keeps_result else ():
            if isinstance(x, SparseTensor):
                own_pattern(x, (*operands, *options.values()))
        return result
    finally:
        current_call.reset(call)


def hand_out(a: SparseTensor) -> Pattern:
    """From now on, the user may write to the indices of `a`, and to no other tensor's through them."""
    for contents in (a._contents.root, a._contents):  # a transpose then has those of its root
        contents.pattern = contents.pattern.handed_out()
    return a._pattern
