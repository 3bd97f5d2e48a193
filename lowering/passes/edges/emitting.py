"""Puts the planned kernels into the graph."""

import math
import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sparse_dispatch.lowering.ir.expressions import is_wide
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import COMBINED_WITH_START, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.planned import Kernel, Result, axes_of, program_of
from sparse_dispatch.lowering.primitives import edge_program

aten = torch.ops.aten


def _dtype_of(result: Result) -> torch.dtype:
    """A narrow sum stays unrounded for the other programs, which subtract it or divide by it."""
    is_unfinished = (
        result.over_all_rows or result.start or (result.kind != "each" and not is_wide(result.term))
    )
    return result.acc if is_unfinished else value_of(result.node).dtype


class _Emitter(Builder):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.replacements: dict[Node, Node] = {}
        self.unrounded: dict[Node, Node] = {}
        self.calls: list[Node] = []

    def _finish(self, result: Result, x: Node) -> None:
        """From the kernel's matrix to the node's value."""
        rows, (heads, width) = shape_of(x)[0], result.layout
        if shape_of(x)[1] != math.prod(result.layout):  # the term was a broadcast
            own_width = width if is_wide(result.term) else 1
            x = self.view(x, (rows, 1 if shape_of(x)[1] == own_width else heads, own_width))
            x = self.expanded(x, (rows, heads, width))
        if result.over_all_rows:
            x = self.call(aten.sum.dim_IntList, x, [0])
        elif result.start is None:
            self.unrounded[result.node] = x
        x = self.view(x, shape_of(result.node))
        if result.start:
            x = self.call(COMBINED_WITH_START[result.kind], x, result.start)
        self.replacements[result.node] = self.cast(x, value_of(result.node).dtype)

    def add(self, kernel: Kernel) -> None:
        if kernel[0].kind != "peak":  # the last result is the one that can have an epilogue
            kernel = sorted(kernel, key=lambda result: is_wide(result.term))
        last, first, axes = max(result.node for result in kernel), kernel[0], axes_of(kernel)
        stored = {result: (result.key, _dtype_of(result)) for result in kernel}
        distinct = {key: result for result, key in stored.items()}
        text, operands = program_of(list(distinct.values()), axes)
        dtypes = [dtype for _, dtype in distinct]
        with self.before(last):
            sizes = self.size(first.nnz), self.size(first.layout.heads)
            operands = [self.on_the_device(x) for x in operands]
            arguments = edge_program.arguments_of(
                text, [*map(self.axis, axes)], *sizes, operands, first.acc, dtypes
            )
            self.calls.append(call := self.call(edge_program.OPERATOR, *arguments))
            outputs = {key: self.call(operator.getitem, call, n) for n, key in enumerate(distinct)}
            for result, key in stored.items():  # equal results may be outputs, which must not alias
                self._finish(
                    result, outputs[key] if distinct[key] is result else self.contiguous(outputs[key])
                )


def emit(graph: Graph, kernels: Sequence[Kernel]) -> None:
    emitter = _Emitter(graph)
    for kernel in kernels:
        emitter.add(kernel)
    for call in emitter.calls:
        call.args = map_arg(call.args, lambda x: emitter.unrounded.get(x, x))
    for old, new in emitter.replacements.items():
        old.replace_all_uses_with(new)
    emitter.tidy()
