"""Turns work on the entries of a pattern into edge programs, in the graph of forward and backward together.

before:  s = index(a, [src]); m = scatter_reduce(zeros, dst, s, "amax"); p = exp(s - index(m, [dst])); ...
         out = scatter_add(zeros, dst, p / index(l, [dst]) * index(x, [src]))
after:   m, l, out = edge_program("return peak(x0[j], 0.0), total(x0[j]), weighted(x1[j], 0.0)", ...)

`forms` knows the gathers and scatters, `lifting` turns what lies between them into expressions, `planning`
chooses the kernels, with `softmax`, and `emitting` changes the graph. Backward is rewritten as forward is, so
it recomputes what it used to read, and the partitioner has nothing of entries x width left to save.
"""

from torch.fx import Graph

from sparse_dispatch.lowering.passes.edges.emitting import emit
from sparse_dispatch.lowering.passes.edges.planning import plan


def fuse_edges(graph: Graph) -> None:
    if kernels := plan(graph):
        emit(graph, kernels)
