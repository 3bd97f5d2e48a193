"""The table that `sparsify` prints."""

import re
from collections.abc import Sequence

from sparse_dispatch._pruning.conversion import SPARSE, Plan
from sparse_dispatch._pruning.formats import SINGLE


def _choice(plan: Plan) -> str:
    if plan.kind != SPARSE:
        return f"{plan.kind}: {plan.reason}"
    is_by_column = plan.weight.holders[0].outputs_dim
    if plan.sides == SINGLE:
        return "CSC" if is_by_column else "CSR"
    rows, columns = plan.sides[:: -1 if is_by_column else 1]
    return f"{'BSC' if is_by_column else 'BSR'}, blocks of {rows} x {columns}"


def _row(pattern: str, shape: Sequence[int], choice: str, plans: Sequence[Plan]) -> tuple[str, ...]:
    shares = sorted(plan.zeros for plan in plans if plan.zeros is not None)
    zeros = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (*shares[:1], *shares[-1:])))
    name = f"{pattern} ({len(plans)})" if len(plans) > 1 else _path(plans[0])
    return name, " x ".join(map(str, shape)), zeros, choice


def _path(plan: Plan) -> str:
    holders = plan.weight.holders
    return next((x for x in holders if x.outputs_dim is not None), holders[0]).path


def table_of(plans: Sequence[Plan]) -> str:
    """Layers that differ only in their numbers share a row."""
    if not plans:
        return "sparsify: the model has no linear layer and no mask"
    groups: dict[tuple[str, Sequence[int], str], list[Plan]] = {}
    for plan in plans:
        key = re.sub(r"\b\d+\b", "*", _path(plan)), tuple(plan.weight.parameter.shape), _choice(plan)
        groups.setdefault(key, []).append(plan)
    rows = [("weight", "shape", "zeros", "format"), *(_row(*key, found) for key, found in groups.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
