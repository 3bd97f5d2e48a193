"""Finds the zeros in dense code, and skips the work on them.

before:  y = mm(scatter(zeros, 1, ids, v), w); dv = gather(mm(g, w.T), 1, ids)
after:   y = segment_reduce(rows, ids, v, w); dv = sampled_dot(rows, ids, g, w)

`analysis` handles the zeros whose number the shapes decide. It starts from `sources`, follows `rules`, and
ends in `products`. `masks` handles those whose number only the data tells.

Forward and backward are one graph here, so a rewrite only has to keep a node's value.
"""

from sparse_dispatch.lowering.passes.zeros.analysis import skip_known_zeros
from sparse_dispatch.lowering.passes.zeros.masks import skip_masked_work

ZERO_PASSES = (skip_known_zeros, skip_masked_work)
