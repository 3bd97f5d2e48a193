"""The table of rules.

A rule is found by its operation's name, so one rule serves `torch.mm`, `Tensor.mm` and `aten.mm`. Its
in-place, `inplace=True` and `out=` forms follow from it. It returns NotImplemented to fall back.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}

# Where ATen's operator must act otherwise than the function of its name, when C++ calls it.
RULES_BELOW_AUTOGRAD: dict[str, Rule] = {}
# Tried before the rule, on a call with no keywords. One returns None if it does not serve.
SHORTCUTS: dict[str, Rule] = {}
# For the functions of torch.distributed. They get native sparse tensors as they are, to write into.
COLLECTIVES: dict[str, Rule] = {}
# Each gets a rule's result and its sparse first operand, and settles which of the two a write will reach.
ALIASING: dict[str, Rule] = {}


def implements(*names: str, table: dict[str, Rule] = RULES) -> Callable[[R], R]:
    def register(rule: R) -> R:
        for name in names:
            if table.setdefault(name, rule) is not rule:
                raise ValueError(f"there are two rules for {name}")
        return rule

    return register
