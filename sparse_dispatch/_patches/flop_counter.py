"""Teaches `torch.utils.flop_counter` our operators, when it is imported.

Importing it here would import Triton, which is slow, and which reads its settings only once.
"""

import gc
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from sparse_dispatch._patches.after_import import after_import
from sparse_dispatch._patches.manifest import FLOP_COUNTER
from sparse_dispatch._patches.patching import Edit, patch
from sparse_dispatch.lowering.cost.formula import FORMULAS, Cost, streaming
from sparse_dispatch.lowering.torch_internals import outside_every_mode


def _counting(formula: Callable[..., Cost]) -> Callable[..., Any]:
    def count(*arguments: Any, out_val: Any = None, prepared: Any = ()) -> Any:
        with outside_every_mode():
            return formula(out_val, *arguments).flops

    return count


def _edits(module: ModuleType) -> Iterator[Edit]:
    # A counter copies the table when it is made, which may be just before the first tensor is wrapped.
    counters = [x for x in gc.get_referrers(module.FlopCounterMode) if type(x) is module.FlopCounterMode]
    for table in (owner.flop_registry for owner in (module, *counters)):
        for operator, formula in FORMULAS.items():
            if formula.__wrapped__ is not streaming and operator.overloadpacket not in table:  # type: ignore[attr-defined]
                yield table, operator.overloadpacket, _counting(formula)


def install() -> None:
    """Once every operator is defined."""
    after_import("torch.utils.flop_counter", lambda module: patch(FLOP_COUNTER, lambda: _edits(module)))
