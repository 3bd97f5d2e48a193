"""Turns the work around matrix products on the edges into tile programs; see Note [Tile programs].

before:  h = relu(index(x, [src]) + mm(e, w)); out = scatter_add(zeros, dst, h)
after:   out = edge_tiles("t0 = product(x1[e], x2[0]); t1 = add(x0[j], t0); t2 = relu(t1); return sum_i(t2)")

`regions` finds the nodes that belong with a product, `translation` turns them into expressions, and `kernels`
groups what must be computed from those. Each node is computed either by tile programs alone or by none, so a
comparison never meets a value that was rounded in two ways. What is narrow, such as a softmax between two
programs, is left to `edges`.
"""

from torch.fx import Graph

from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.tiles.kernels import emit
from sparse_dispatch.lowering.passes.tiles.regions import region_of
from sparse_dispatch.lowering.passes.tiles.translation import Translation


def fuse_tiles(graph: Graph) -> None:
    edges = forms.edge_counts(graph) if any(map(forms.product_of, graph.nodes)) else set()
    nodes = forms.large_node_counts(graph, edges)
    for rows in [*sorted(edges, key=str), *sorted(nodes, key=str)]:
        if region := region_of(graph, rows, rows in edges):
            builder = Builder(graph)
            builder.take_sizes_early()
            emit(builder, Translation(builder, region))
            builder.tidy()
