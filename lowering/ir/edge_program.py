"""Programs that a kernel runs on each entry of a pattern, in place of tensors of entries x width.

Note [Edge programs]
Besides pointwise operations, it has the sum over the width:

    t0 = mul(x0[i,h], x1[j,h]); t1 = sum_width(t0); return peak(t1, 0.0), total(t1), weighted(x2[j,h], 0.0)

Each value is heads x width, and broadcasts where either is 1. A value of width 1 is called narrow.
`x0[j]` is the row of operand 0 at the entry's id in index j, `x0[e]` is the entry's own row, and `x0[0]` is
all of the operand. With `,h` that row is split into the heads; without, they share it.

A result is one of these, over the entries that have the same id in index i:

    sum(a), mean(a)           zero if there are none
    max(a, c), min(a, c)      c if there are none
    peak(s, c), total(s)      of narrow scores: the greatest, and the sum of exp(s - peak)
    weighted(a, c)            the sum of a * exp(s - peak) / (total + c), in the same pass as those two

or else all results are `each(a)`: a narrow value for every entry. The results that are not narrow have one
width. The same steps give the same bits in every program, so that backward can compare what it recomputes.

Note [Tile programs]
A program with matrix products visits the entries as they are stored, a tile at a time. It has no heads, its
values may have any widths, and it has these steps too:

    product(a, x2[0])         a @ x2
    repeat(a, n)              each column n times over
    sum_groups(a, n)          the sum of every n columns

Its results may differ in width and in index, so one pass serves a whole layer's backward:

    each(a)                   for every entry
    sum_j(a), max_j(a)        over the entries with the same id in index j; an empty maximum is -inf
    sum_all(a), outer(a, b)   over all entries: the sum of a, and a.T @ b
"""

import math

from sparse_dispatch.lowering.ir.operations import POINTWISE, PRODUCT, REPEAT, SUM_GROUPS, SUM_WIDTH
from sparse_dispatch.lowering.ir.program import WHOLE, Dialect

AXES = "ijklmnopqr"
ROW, ENTRY = "i", "e"
SUM_ALL, OUTER = "sum_all", "outer"
SCATTERS = {f"{kind}_{axis}": (kind, n) for kind in ("sum", "max") for n, axis in enumerate(AXES)}

# Of the results that are no sums: what each starts from, and the operation that takes in a term.
IDENTITY_OF = {"max": -math.inf, "peak": -math.inf, "min": math.inf}
COMBINED_BY = {"max": "maximum", "peak": "maximum", "min": "minimum"}

_READ = rf"x(?P<operand>\d+)\[(?P<place>[{AXES}{ENTRY}{WHOLE}])"

parse = Dialect(
    "edge_program",
    rf"{_READ}(?P<headed>,h)?\]",
    (*POINTWISE, SUM_WIDTH),
    {"sum": 1, "mean": 1, "max": 2, "min": 2, "peak": 2, "total": 1, "weighted": 2, "each": 1},
    "(each )+|peak total (weighted )*|((sum|mean|max|min) )+",
).parse
parse_tiles = Dialect(
    "edge_tiles",
    rf"{_READ}\]",
    (*POINTWISE, PRODUCT, REPEAT, SUM_GROUPS),
    {"each": 1, SUM_ALL: 1, OUTER: 2, **dict.fromkeys(SCATTERS, 1)},
    returns_numbers=False,
).parse
