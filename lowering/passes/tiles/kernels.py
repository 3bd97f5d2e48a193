"""Groups what the graph needs of a region into one kernel for each level, and puts those into the graph."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from sparse_dispatch.lowering.dtypes import name_of
from sparse_dispatch.lowering.ir.edge_program import AXES, ENTRY
from sparse_dispatch.lowering.ir.expressions import Expression, in_order
from sparse_dispatch.lowering.ir.operations import PRODUCT
from sparse_dispatch.lowering.ir.program import WHOLE, Read, text_of
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.building import Builder
from sparse_dispatch.lowering.passes.edges.forms import COMBINED_WITH_START, Index, shape_of, value_of
from sparse_dispatch.lowering.passes.tiles.regions import NARROW, dims_summed_by
from sparse_dispatch.lowering.passes.tiles.translation import BACKWARD, Reduction, Translation
from sparse_dispatch.lowering.primitives import edge_tiles

aten = torch.ops.aten

# In multiplications for each column of a value. Storing it and reading it back costs about `_STORE`.
_STEP, _LOAD, _STORE = 4, 16, 128
_MOST_STEPS = 192  # of a kernel that could be two; the compiler's time grows faster than they do


@dataclass(eq=False)
class _Kernel:
    level: int
    nodes: list[Node] = field(default_factory=list)
    computed: dict[Expression, None] = field(default_factory=dict)
    results: dict[tuple[Reduction, torch.dtype], Node | None] = field(default_factory=dict)

    @property
    def axes(self) -> list[Index]:
        places = [r.by for r, _ in self.results] + [x.load.place for x in self.computed if x.load]
        return [place for place in dict.fromkeys(places) if isinstance(place, Index)]


class _Plan:
    def __init__(self, translation: Translation) -> None:
        self.translation, self.acc = translation, translation.region.acc
        self.kernels: list[_Kernel] = []
        self.stored: dict[Expression, tuple[_Kernel, torch.dtype]] = {}
        self._first: dict[Expression, _Kernel] = {}
        outputs = translation.builder.graph.output_node().all_input_nodes
        # The caller may change an output in place, so backward must not come to need one.
        self._returned = {
            translation.values.get(translation.region.unviewed(x)) for x in filter(forms.is_tensor, outputs)
        }
        for node in sorted(self._needed(), key=lambda node: (translation.levels[node], node)):
            self._add(node)

    def results_of(self, node: Node) -> list[tuple[Reduction, torch.dtype]]:
        if node in self.translation.values:
            return [(Reduction("each", (self.translation.values[node],)), value_of(node).dtype)]
        return [(reduction, self.acc) for reduction in self.translation.reductions[node]]

    def _needed(self) -> set[Node]:
        """Of the translated nodes, those that are still read from memory."""
        translation, seen = self.translation, set[Any]()
        pending = [node for node in translation.builder.graph.nodes if node.is_impure(impure_random=False)]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if node not in translation.levels:
                pending += node.all_input_nodes
                continue
            scatter = forms.scatter_of(node)
            pending += filter(None, (scatter.by.node, scatter.start) if scatter else ())
            terms = [term for result, _ in self.results_of(node) for term in result.terms]
            for term in list(in_order(terms, seen.__contains__)):
                seen.add(term)
                if term.load:
                    place = term.load.place
                    pending += [term.load.source, *([place.node] if isinstance(place, Index) else [])]
        return seen & translation.levels.keys()

    def _cost(self, value: Expression) -> int:
        widths, cost = self.translation.widths, 0
        for term in in_order([value], lambda x: x in self.stored or widths[x] <= NARROW):
            if term.load:
                cost += 0 if term.load.place == WHOLE else _LOAD * widths[term]
            else:
                cost += widths[term] * (widths[term.arguments[0]] if term.operation == PRODUCT else _STEP)  # type: ignore[index]
        return cost

    def _is_read(self, term: Expression, kernel: _Kernel) -> bool:
        """Whether to take it from an earlier kernel. Backward computes again what forward did not store."""
        first, width = self._first.get(term, kernel), self.translation.widths[term]
        if term.load or first is kernel or not self._varies(term):
            return False
        if kernel.level >= BACKWARD and term in self._returned and first.level < BACKWARD:
            return False
        if term in self.stored or width <= NARROW:
            return True
        is_own = forms.is_backward(self.translation.origins[term]) == (kernel.level >= BACKWARD)
        return (
            is_own
            and first.level // BACKWARD == kernel.level // BACKWARD
            and self._cost(term) > _STORE * width
        )

    @staticmethod
    def _varies(term: Expression) -> bool:
        return any(x.load and x.load.place != WHOLE for x in in_order([term]))

    def _cone(self, terms: Iterable[Expression], kernel: _Kernel) -> list[Expression]:
        return list(in_order(terms, lambda x: x in kernel.computed or self._is_read(x, kernel)))

    def _kernel_for(self, node: Node, terms: list[Expression], indices: list[Any]) -> _Kernel:
        level = self.translation.levels[node]
        if self.kernels and (last := self.kernels[-1]).level == level:
            more = self._cone(terms, last)
            places = {*last.axes, *indices, *(x.load.place for x in more if x.load)} - {None, ENTRY, WHOLE}
            if len(places) <= len(AXES) and (
                len(more) <= NARROW or len(last.computed) + len(more) <= _MOST_STEPS
            ):
                return last
        self.kernels.append(_Kernel(level))
        return self.kernels[-1]

    def _store(self, term: Expression, kernel: _Kernel, dtype: torch.dtype) -> None:
        kernel.results[Reduction("each", (term,)), dtype] = None
        self.stored.setdefault(term, (kernel, dtype))

    def _add(self, node: Node) -> None:
        results = self.results_of(node)
        terms = [term for result, _ in results for term in result.terms]
        kernel = self._kernel_for(node, terms, [result.by for result, _ in results])
        cone = self._cone(terms, kernel)
        kernel.computed |= dict.fromkeys(cone)
        for term in [*terms, *(a for x in cone for a in x.arguments if isinstance(a, Expression))]:
            if term not in kernel.computed and term not in self.stored:
                self._store(term, self._first[term], self.acc)
        for term in cone:
            self._first.setdefault(term, kernel)
        kernel.nodes.append(node)
        kernel.results |= dict.fromkeys(results)
        if node in self.translation.values:
            self._store(terms[0], kernel, results[0][1])


def _call(builder: Builder, plan: _Plan, kernel: _Kernel) -> Node:
    axes, operands = kernel.axes, dict[tuple[Node, bool], int]()

    def read(term: Expression) -> str | None:
        if term not in kernel.computed:
            earlier, dtype = plan.stored[term]
            source, place = earlier.results[Reduction("each", (term,)), dtype], ENTRY
        elif term.load:
            source, place, _ = term.load
        else:
            return None
        assert source is not None
        number = operands.setdefault((builder.on_the_device(source), place == WHOLE), len(operands))
        return str(Read(number, AXES[axes.index(place)] if isinstance(place, Index) else place, False))

    results = [
        (f"{kind}_{AXES[axes.index(index)]}" if index else kind, terms)
        for (kind, terms, index), _ in kernel.results
    ]
    indices, kinds, sizes = ([builder.axis(index)[part] for index in axes] for part in range(3))
    arguments = [text_of(results, read), indices, kinds, sizes, builder.size(plan.translation.region.nnz)]
    dtypes = [name_of(dtype) for _, dtype in kernel.results]
    return builder.call(edge_tiles.OPERATOR, *arguments, [x for x, _ in operands], plan.acc, dtypes)


def _finished(builder: Builder, node: Node, x: Node, counts: Node | None = None) -> Node:
    """From a kernel's matrices to the value of a node that reduces."""
    if dims := dims_summed_by(node):
        x = builder.view(x, [1, *shape_of(node.args[0])[1:]])
        return builder.call(aten.sum.dim_IntList, x, dims) if len(dims) > 1 else x
    if not (scatter := forms.scatter_of(node)):
        return x
    if scatter.kind == "mean":
        x = builder.call(aten.div.Tensor, x, builder.call(aten.clamp_min.default, counts, 1))
    elif counts:
        x = builder.call(aten.neg.default, x) if scatter.kind == "min" else x
        empty = builder.full([], scatter.empty, value_of(x).dtype)
        x = builder.call(aten.where.self, builder.call(aten.gt.Scalar, counts, 0), x, empty)
    x = builder.view(x, shape_of(node))
    return builder.call(COMBINED_WITH_START[scatter.kind], x, scatter.start) if scatter.start else x


def emit(builder: Builder, translation: Translation) -> None:
    plan, replacements = _Plan(translation), {}
    for kernel in plan.kernels:
        with builder.before(max(kernel.nodes)):
            call, taken = _call(builder, plan, kernel), set()
            for position, result in enumerate(kernel.results):
                kernel.results[result] = builder.call(operator.getitem, call, position)
            for node in kernel.nodes:
                x, *counts = (kernel.results[result] for result in plan.results_of(node))
                assert x is not None
                x = builder.contiguous(x) if x in taken else x  # equal outputs must not alias
                taken.add(x)
                x = x if node in translation.values else _finished(builder, node, x, *counts)
                replacements[node] = builder.like(x, node)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
