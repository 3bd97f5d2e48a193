"""Puts the planned kernels into the graph."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.expressions import Kernel, Result, axes_of, is_wide, program_of
from sparse_dispatch.lowering.passes.edges.forms import Index, Size, shape_of, value_of
from sparse_dispatch.lowering.passes.pointwise import CAST
from sparse_dispatch.lowering.primitives import edge_program
from sparse_dispatch.lowering.torch_internals import sort_topologically

aten = torch.ops.aten

_KEPT_META = ("partitioner_tag", "stack_trace", "nn_module_stack", "from_node", "recompute", "ac_graph_id")


class _Emitter:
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
        self.replacements: dict[Node, Node] = {}
        self.unrounded: dict[Node, Node] = {}
        self.calls: list[Node] = []

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        examples: Any = map_arg(args, lambda x: x.meta["val"])
        with self._fake_mode:
            node.meta = {**self._meta, "val": target(*examples, **kwargs)}
        return node

    def _size(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._sizes:  # a product of dimensions
            first, rest = size.as_two_terms() if size.is_Mul else (size.base, size / size.base)
            return self._call(
                operator.mul, *(self._size(int(n) if n.is_Integer else n) for n in (first, rest))
            )
        node, dim = self._sizes[size]
        return node if dim is None else self._call(aten.sym_size.int, node, dim)

    def _view(self, x: Node, shape: Sequence[Size]) -> Node:
        return (
            x if shape_of(x) == tuple(shape) else self._call(aten.view.default, x, [*map(self._size, shape)])
        )

    def _on(self, device: torch.device, x: Node) -> Node:
        """A number may be on the CPU. As a node, its copy stays out of CUDA graphs; it does not wait."""
        is_there = value_of(x).device == device
        return x if is_there else self._call(torch.ops.prims.device_put.default, x, device, True)

    def _axis(self, index: Index) -> tuple[Node, str, Any]:
        wraps = index.wraps and index.contents not in self._strict
        form = edge_program.WRAPPING_IDS if wraps else edge_program.IDS
        return index.node, edge_program.OFFSETS if index.compressed else form, self._size(index.size)

    def _finish(self, result: Result, x: Node) -> None:
        """From the kernel's matrix to the node's value."""
        rows, (heads, width) = shape_of(x)[0], result.layout
        if shape_of(x)[1] != math.prod(result.layout):  # the term was a broadcast
            own_width = width if is_wide(result.term) else 1
            x = self._view(x, (rows, 1 if shape_of(x)[1] == own_width else heads, own_width))
            x = self._call(aten.expand.default, x, [*map(self._size, (rows, heads, width))])
            x = self._call(aten.clone.default, x, memory_format=torch.contiguous_format)
        if result.over_all_rows:
            x = self._call(aten.sum.dim_IntList, x, [0])
        elif result.start is None:
            self.unrounded[result.node] = x
        x = self._view(x, shape_of(result.node))
        if result.start:
            x = self._call(aten.add.Tensor, x, result.start)
        if value_of(x).dtype != value_of(result.node).dtype:
            x = self._call(CAST.default, x, value_of(result.node).dtype)
        self.replacements[result.node] = x

    def add(self, kernel: Kernel) -> None:
        if kernel[0].kind != "peak":  # the last result is the one that can have an epilogue
            kernel = sorted(kernel, key=lambda result: is_wide(result.term))
        last, first, axes = max(result.node for result in kernel), kernel[0], axes_of(kernel)
        self._meta = {key: last.meta[key] for key in _KEPT_META if key in last.meta}
        self._fake_mode = value_of(last).fake_mode  # type: ignore[attr-defined]
        text, operands = program_of(kernel, axes)
        # A narrow sum stays unrounded for the other programs, which subtract it or divide by it.
        dtypes = [
            r.acc
            if r.over_all_rows or r.start or (r.kind != "each" and not is_wide(r.term))
            else value_of(r.node).dtype
            for r in kernel
        ]
        with self.graph.inserting_before(last):
            sizes = self._size(first.nnz), self._size(first.layout.heads)
            operands = [self._on(value_of(last).device, x) for x in operands]
            arguments = edge_program.arguments_of(
                text, [*map(self._axis, axes)], *sizes, operands, first.acc, dtypes
            )
            self.calls.append(call := self._call(edge_program.OPERATOR, *arguments))
            for position, result in enumerate(kernel):
                self._finish(result, self._call(operator.getitem, call, position))


def emit(graph: Graph, kernels: Sequence[Kernel]) -> None:
    emitter = _Emitter(graph)
    for kernel in kernels:
        emitter.add(kernel)
    for call in emitter.calls:
        call.args = map_arg(call.args, lambda x: emitter.unrounded.get(x, x))
    for old, new in emitter.replacements.items():
        old.replace_all_uses_with(new)
    sort_topologically(graph)
    graph.eliminate_dead_code()
