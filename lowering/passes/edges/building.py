"""Adds nodes to a graph, each with the example value that Inductor expects."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.forms import Index, Size, shape_of, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST
from sparse_dispatch.lowering.primitives import edge_program
from sparse_dispatch.lowering.torch_internals import leaves, sort_topologically

aten = torch.ops.aten

_KEPT_META = ("partitioner_tag", "stack_trace", "nn_module_stack", "from_node", "recompute", "ac_graph_id")


class Builder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._meta: dict[str, Any] = {}
        self._sizes: dict[Size, tuple[Node, int | None]] = {}
        self._strict = set()  # the ids that something in the graph would refuse if they were negative
        # Incoming gradients go last, as forward must not take a size from one.
        for node in sorted(graph.nodes, key=forms.is_incoming_gradient):
            if isinstance(value := node.meta.get("val"), torch.SymInt):
                self._sizes.setdefault(forms.plain(value), (node, None))
            elif forms.is_tensor(node):
                for dim, size in enumerate(shape_of(node)):
                    self._sizes.setdefault(size, (node, dim))
                form = forms.gather_of(node) or forms.scatter_of(node)
                if form and form.by and not form.by.wraps:
                    self._strict.add(form.by.contents)

    @contextlib.contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """New nodes belong where this one does: to forward or backward, and to its line of the model."""
        self._meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        self._example = leaves(node.meta["val"])[0]
        with self.graph.inserting_before(node):
            yield

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        examples: Any = map_arg(args, lambda x: x.meta["val"])
        with self._example.fake_mode:
            node.meta = {**self._meta, "val": target(*examples, **kwargs)}
        return node

    def size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._sizes:  # a product of dimensions
            first, rest = size.as_two_terms() if size.is_Mul else (size.base, size / size.base)
            return self.call(operator.mul, *(self.size(int(n) if n.is_Integer else n) for n in (first, rest)))
        node, dim = self._sizes[size]
        return node if dim is None else self.call(aten.sym_size.int, node, dim)

    def view(self, x: Node, shape: Sequence[Size]) -> Node:
        if shape_of(x) == tuple(shape):
            return x
        if not forms.can_view(x, shape):
            x = self.contiguous(x)
        return self.call(aten.view.default, x, [*map(self.size, shape)])

    def contiguous(self, x: Node) -> Node:
        return self.call(aten.clone.default, x, memory_format=torch.contiguous_format)

    def expanded(self, x: Node, shape: Sequence[Size]) -> Node:
        return self.contiguous(self.call(aten.expand.default, x, [*map(self.size, shape)]))

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if value_of(x).dtype == dtype else self.call(CAST.default, x, dtype)

    def on_the_device(self, x: Node) -> Node:
        """A number may be on the CPU. As a node, its copy stays out of CUDA graphs; it does not wait."""
        device = self._example.device
        return (
            x
            if value_of(x).device == device
            else self.call(torch.ops.prims.device_put.default, x, device, True)
        )

    def full(self, shape: Sequence[Size], number: float, dtype: torch.dtype) -> Node:
        sizes = [*map(self.size, shape)]
        return self.call(aten.full.default, sizes, number, dtype=dtype, device=self._example.device)

    def like(self, x: Node, node: Node) -> Node:
        """With the node's shape and dtype."""
        return self.cast(self.view(x, shape_of(node)), value_of(node).dtype)

    def axis(self, index: Index) -> tuple[Node, str, Any]:
        form = edge_program.WRAPPING_IDS if self._wraps(index) else edge_program.IDS
        return index.node, edge_program.OFFSETS if index.compressed else form, self.size(index.size)

    def _wraps(self, index: Index) -> bool:
        return index.wraps and index.contents not in self._strict

    def _indexing(self, target: Any, x: Node, index: Index, *rest: Any) -> Node:
        node = self.call(target, x, [self.view(index.node, [index.nnz])], *rest)
        node.meta["original_aten"] = target if self._wraps(index) else aten.index_select.default
        return node

    def gather(self, table: Node, index: Index) -> Node:
        return self._indexing(aten.index.Tensor, table, index)

    def scatter(self, terms: Node, index: Index) -> Node:
        zeros = self.full([index.size, *shape_of(terms)[1:]], 0, value_of(terms).dtype)
        return self._indexing(aten.index_put.default, zeros, index, terms, True)

    def take_sizes_early(self) -> None:
        """So that no tensor stays only because something asks for its size."""
        for node in list(self.graph.find_nodes(op="call_function", target=aten.sym_size.int)):
            if first := self._sizes.get(forms.plain(node.meta["val"])):
                if first[1] is not None:
                    node.args = first
                elif first[0] is not node:
                    node.replace_all_uses_with(first[0])

    def tidy(self) -> None:
        sort_topologically(self.graph)
        self.graph.eliminate_dead_code()
