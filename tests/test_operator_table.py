"""Generates docs/operators.md by running each operator. With EXPECTTEST_ACCEPT=1 it rewrites the file.

Otherwise one test for each operator of OpInfo runs it against its marks, and one holds the rest of the page.
"""

import functools
import itertools
import os
import re
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from opinfos import DTYPES, OPS, check, dtypes_of, rule_name, samples_of
from sparse_dispatch._core.registry import RULES
from support import LAYOUTS, in_layout

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

INTRODUCTION = """# Operators

This page is generated from the rules. An operator works as a function and as a method, eager and compiled,
with gradients, and in its in-place and `out=` forms wherever the result is sparse. Every layout may be batched
or hybrid. [Sparse tensors](tensors.md) says which results are sparse.

A mark says that the operator ran on one of PyTorch's OpInfo samples, with no fallback, and agreed with dense
tensors. `make test-opinfo` runs every sample, with gradients. For `sparse.*`, the accessors, the conversions and
attention under a sparse mask, which have no samples, a mark says that a call runs.

Half is float16 and bfloat16. Integer, bool and complex values run on a slower path in plain torch.
"""


def vector(a):
    return torch.ones(a.size(1), 1, dtype=a.dtype)


# The operators that OpInfo has no usable samples of: the rule, its public name, and a call.
CALLS = {
    "_sparse_addmm": ("sparse.addmm", lambda a: torch.sparse.addmm(vector(a), a, vector(a))),
    "_sparse_log_softmax": ("sparse.log_softmax", lambda a: torch.sparse.log_softmax(a, 1)),
    "_sparse_mm": ("sparse.mm", lambda a: torch.sparse.mm(a, vector(a))),
    "_sparse_softmax": ("sparse.softmax", lambda a: torch.sparse.softmax(a, 1)),
    "_sparse_sum": ("sparse.sum", lambda a: torch.sparse.sum(a, 1)),
    "_spsolve": ("sparse.spsolve", lambda a: torch.sparse.spsolve(a, vector(a)[:, 0])),
    "sparse_sampled_addmm": (
        "sparse.sampled_addmm",
        lambda a: torch.sparse.sampled_addmm(a, vector(a), vector(a).t()),
    ),
    "scaled_dot_product_attention": (
        "F.scaled_dot_product_attention",
        lambda a: torch.nn.functional.scaled_dot_product_attention(*[vector(a)] * 3, a != 0),
    ),
    "item": ("item", lambda a: in_layout(torch.ones(1, 1, dtype=a.dtype).to_sparse(), a.layout).item()),
    "sparse_mask": ("sparse_mask", lambda a: a.to_dense().sparse_mask(a)),
    "to_sparse_bsr": ("to_sparse_bsr", lambda a: a.to_sparse_bsr(2)),
    "to_sparse_bsc": ("to_sparse_bsc", lambda a: a.to_sparse_bsc(2)),
    **{
        name: (name, lambda a, name=name: getattr(a, name)())
        for name in """
            coalesce detach to_dense to_sparse_coo to_sparse_csr to_sparse_csc tolist
            values indices crow_indices col_indices ccol_indices row_indices
        """.split()  # noqa: SIM905
    },
}


def works(call, layout, dtype):
    try:
        call(in_layout(torch.eye(4, dtype=dtype).to_sparse(), layout))
    except ValueError:  # what this package raises for operands that it refuses
        return False
    return True


def family_of(name):
    rule = getattr(RULES[name], "func", RULES[name])
    return rule.__module__.rpartition(".")[2].replace("_", " ").capitalize()


VARIANTS = defaultdict(list)
for op in OPS:
    if op.name not in CALLS:
        VARIANTS[op.name.replace("nn.functional", "F")].append(op)


def agrees(op, layout, dtype):
    """Whether a sample ran, a matrix if there is one. A wrong result raises."""

    def has_a_matrix(call):
        first = next((x for x in tree_leaves(call) if getattr(x, "dtype", None) == dtype), None)
        return first is not None and first.dim() > 1 and first.numel() > 1

    calls = itertools.chain(filter(has_a_matrix, samples_of(op, dtype)), samples_of(op, dtype))
    runs = (check(op, x, dtype, layout, every, gradients=False) for x in calls for every in (False, True))
    return dtype in dtypes_of(op) and any(runs)


@functools.cache
def marks_from_a_run(name):
    ops = VARIANTS[name]
    layouts = [any(agrees(op, layout, dtypes_of(op)[0]) for op in ops) for layout in LAYOUTS]
    dtypes = [any(all(agrees(op, LAYOUTS[0], x) for x in kind) for op in ops) for kind in DTYPES.values()]
    return (*layouts, *dtypes)


def marks_on_the_page():
    table = [line.split("|")[2:-1] for line in PAGE.read_text(encoding="utf-8").splitlines() if "|" in line]
    return {
        name: tuple("✓" in cell for cell in cells)
        for names, *cells in table
        for name in re.findall("`(.+?)`", names)
    }


def rows(marks_of):
    for name, (op, *_) in VARIANTS.items():
        yield family_of(rule_name(op)), name, marks_of(name)
    for name, (public, call) in CALLS.items():
        layouts = [works(call, layout, torch.float32) for layout in LAYOUTS]
        dtypes = [
            all(works(call, LAYOUTS[layouts.index(True)], dtype) for dtype in kind)
            for kind in DTYPES.values()
        ]
        yield family_of(name), public, (*layouts, *dtypes)


def page(marks_of):
    names = defaultdict(list)
    for family, name, row in sorted(rows(marks_of)):
        names[family, row].append(f"`{name}`")
    columns = ["Family", "Operators", *(str(layout)[-3:].upper() for layout in LAYOUTS), *DTYPES]
    lines = [INTRODUCTION, f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for (family, row), listed in names.items():
        lines.append(f"| {' | '.join([family, ', '.join(listed), *('✓' if mark else '' for mark in row)])} |")
    listed = {rule_name(op) for op in OPS} | set(CALLS)
    others = sorted(
        {
            name.removesuffix(".__get__")
            for name in set(RULES) - listed
            if name[0] != "_" and "." not in name.removesuffix(".__get__")
        }
    )
    others = [name.replace("special_", "special.").replace("linalg_", "linalg.") for name in others]
    return "\n".join(
        [
            *lines,
            "",
            f"Other spellings, and methods that every tensor has: {', '.join(f'`{name}`' for name in others)}.",
            "",
        ]
    )


pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="OpInfo differs between versions of torch"
)
STALE = "stale; run this file with EXPECTTEST_ACCEPT=1"


def test_the_page_is_current():
    if os.environ.get("EXPECTTEST_ACCEPT"):
        PAGE.write_text(page(marks_from_a_run), encoding="utf-8")
    marks = marks_on_the_page()
    assert PAGE.read_text(encoding="utf-8") == page(lambda name: marks.get(name, ())), STALE


@pytest.mark.parametrize("name", VARIANTS)
def test_marks_come_from_a_run(name):
    assert marks_on_the_page().get(name) == marks_from_a_run(name), STALE
