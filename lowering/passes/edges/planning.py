"""Chooses the nodes that become edge programs, and those that share a kernel."""

import math
from collections.abc import Hashable, Iterable, Sequence, Set

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.ir.edge_program import AXES
from sparse_dispatch.lowering.ir.expressions import dots_of, is_wide, parts_of
from sparse_dispatch.lowering.kernels.select import runs_cpp
from sparse_dispatch.lowering.passes.edges import forms, results
from sparse_dispatch.lowering.passes.edges.blocks import has_static_rows
from sparse_dispatch.lowering.passes.edges.forms import Scatter, is_backward, value_of
from sparse_dispatch.lowering.passes.edges.lifting import Lifter
from sparse_dispatch.lowering.passes.edges.planned import Kernel, Result, axes_of, gathers_rows, indices_of
from sparse_dispatch.lowering.passes.edges.softmax import Softmax, from_output, softmax_of
from sparse_dispatch.lowering.passes.pointwise import compares, operation_of
from sparse_dispatch.lowering.primitives import edge_tiles, sampled_dot
from sparse_dispatch.lowering.torch_internals import storage_of

aten = torch.ops.aten

_MOST_RESULTS = 4
# Inductor leaves the other scatters to ATen, which adds whole rows.
_ATOMIC = (aten.index_put, aten._unsafe_index_put, aten._unsafe_masked_index_put_accumulate)
_ONLY_FUSED = choices.Choice(
    "edges", choices.REGROUP, {}, remark="a softmax or a dot product then needs no pass of its own"
)


class _Plan:
    def __init__(self, graph: Graph, scatters: dict[Node, Scatter], stored: Set[Node]) -> None:
        self.graph, self.lifter = graph, Lifter(graph, stored)
        self.kernels: dict[Node, Kernel] = {}
        self.softmaxes: list[Softmax] = []
        self.weighed: set[Node] = set()  # the scatters for which the cost model has chosen
        self._ways = {node: results.scattered(self.lifter, node, s) for node, s in scatters.items()}
        self._add_softmaxes()
        self._powers = {softmax.power for softmax in self.softmaxes}
        reductions = [ways[0] for node, ways in self._ways.items() if ways and node not in self.kernels]
        for result in filter(self._pays_alone, reductions):
            self._add([result])
        self._maps = self._candidate_maps()
        self._add_followers(reductions)
        if self.kernels:  # a graph that passes no messages keeps Inductor's own code
            for result in filter(self._spares_atomics, reductions):
                self._add([result])
        self.live = self._add_live_maps()

    def _add(self, kernel: Kernel) -> None:
        self.kernels |= {result.node: kernel for result in kernel}

    def inputs(self, node: Node) -> list[Node]:
        """As they will be."""
        return (
            [x for r in self.kernels[node] for x in r.inputs]
            if node in self.kernels
            else node.all_input_nodes
        )

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += self.inputs(node)
        return found

    def _independent(self, kernel: Kernel) -> bool:
        return self.ancestors(x for r in kernel for x in r.inputs).isdisjoint(r.node for r in kernel)

    def _add_softmaxes(self) -> None:
        for ways in self._ways.values():
            if ways and (peak := next(way for way in ways if way.layout.width == 1)).kind == "max":
                sums = [way for others in self._ways.values() for way in others if way.index == peak.index]
                sums = [
                    way
                    for way in sums
                    if way.kind == "sum" and not way.start and way.node not in self.kernels
                ]
                sums = [way for way in sums if way.acc == peak.acc and not is_backward(way.node)]
                if softmax := softmax_of(self.lifter.expressions, peak, sums, self._independent):
                    self.softmaxes.append(softmax)
                    self._add(softmax.kernel)
                    choices.tell(_ONLY_FUSED, peak.node.meta.get("stack_trace"))

    def _is_costly(self, result: Result) -> bool:
        """Whether it holds a value that only an edge program should compute."""
        return bool(dots_of(result.term)) or not self._powers.isdisjoint(parts_of(result.term))

    def _pays_alone(self, result: Result) -> bool:
        if result.node.target in results.PRIMITIVES:
            return bool(result.nodes) and (result.layout.width != 1 or self._is_costly(result))
        if not gathers_rows(result.term) or is_backward(result.node):
            return False
        columns = math.prod(result.layout)
        if not isinstance(columns, int):
            choice = choices.Choice("edges", choices.REGROUP, {}, remark="the width may change")
        elif self._is_costly(result):
            choice = _ONLY_FUSED
        else:
            choice = choices.regrouping(columns, result.acc.itemsize)
        self.weighed.add(result.node)
        choices.tell(choice, result.node.meta.get("stack_trace"))
        return choice.chosen == choices.REGROUP

    def _spares_atomics(self, result: Result) -> bool:
        """A sum of stored rows, such as an embedding's gradient, that a CPU would add number by number."""
        columns, node = math.prod(result.layout), result.node
        return (
            node not in self.kernels
            and operation_of(node) in _ATOMIC
            and runs_cpp(value_of(node))
            and not indices_of(result.term)
            and is_wide(result.term)
            and isinstance(columns, int)
            and choices.regrouping(columns, result.acc.itemsize).chosen == choices.REGROUP
        )

    def _candidate_maps(self) -> dict[Node, Result]:
        exps = self.graph.find_nodes(op="call_function", target=aten.exp.default) if self._powers else []
        powers = {n for n in exps if (r := results.at_each_entry(self.lifter, n)) and r.term in self._powers}
        found = (results.at_each_entry(self.lifter, n) for n in results.narrow_followers(self.graph, powers))
        return {result.node: result for result in found if result and self._is_costly(result)}

    def _add_followers(self, reductions: Sequence[Result]) -> None:
        """What pays once forward has checked an index, or grouped by it."""
        pairs = [r for r in self._maps.values() if len(indices_of(r.term)) > 1 and not is_backward(r.node)]
        kernels = [*self.kernels.values(), *([result] for result in pairs)]
        read = {index.contents for kernel in kernels for index in axes_of(kernel)}
        read |= {i.contents for r in self._maps.values() if _is_of_primitive(r) for i in indices_of(r.term)}
        tiles = self.graph.find_nodes(op="call_function", target=edge_tiles.OPERATOR)
        read |= {forms.contents_of(ids) for call in tiles for ids in call.args[1]}
        self._maps = {
            n: r for n, r in self._maps.items() if any(i.contents in read for i in indices_of(r.term))
        }
        grouped = {kernel[0].index for kernel in kernels}
        for result in reductions:
            assert result.index is not None
            pays = result.index in grouped or (is_backward(result.node) and result.index.contents in read)
            if pays and result.node not in self.kernels and result.node.target not in results.PRIMITIVES:
                self._add([result])
        indices = {kernel[0].index for kernel in self.kernels.values() if kernel[0].index}
        for node in self.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
            if total := results.summed_over_entries(self.lifter, node, indices):
                self._add([total])
        self._shorten_softmax_backward()

    def _shorten_softmax_backward(self) -> None:
        # The caller may change an output in place, so backward must not come to need one.
        outputs = forms.returned_storages(self.graph)
        for softmax in self.softmaxes:
            if softmax.weighted and storage_of(value_of(softmax.weighted.node)) not in outputs:
                for node, [result, *_] in list(self.kernels.items()):
                    if is_backward(node) and (short := from_output(self.lifter.expressions, result, softmax)):
                        self._add([short])

    def _add_live_maps(self) -> set[Node]:
        """Narrow values that something else still reads. Returns the nodes that will remain."""
        live, pending = set(), [node for node in self.graph.nodes if node.is_impure(impure_random=False)]
        while pending:
            if (node := pending.pop()) not in live:
                live.add(node)
                if node in self._maps and node not in self.kernels:
                    self._add([self._maps[node]])
                pending += self.inputs(node)
        return live

    def must_be_stored(self) -> set[Node]:
        """What Inductor will compute anyway, or must, so that kernels should read it."""
        forward = self.ancestors(x for x in self.graph.output_node().all_input_nodes if not is_backward(x))
        planned = [result for node in self.live for result in self.kernels.get(node, ())]
        found = {x for result in planned if not is_backward(result.node) for x in result.covered & forward}
        for node in self.live:
            if (reduction := forms.reduction_of(node)) and reduction[0] in ("max", "min"):
                found |= self._compared_terms(node, forms.unreshaped(reduction[1]))
        return found

    def _compared_terms(self, extreme: Node, source: Node) -> set[Node]:
        """The winner is found by ==, in backward or by the user, so no term may be computed in two ways."""
        result = next((r for r in self.kernels.get(extreme, ()) if r.node is extreme), None)
        if result is None or (_is_compared(source) and dots_of(result.term)):  # a GPU's sums vary by tile
            return {source}
        parts = (
            {source} if result.kind == "peak" else self.lifter.lift(source, result.layout, result.acc).nodes
        )
        return self.live & parts

    def merged(self) -> list[Kernel]:
        """Results over the same entries that read or compute something alike take one pass."""
        kernels: list[Kernel] = []
        for node in self.graph.nodes:
            kernel = self.kernels.get(node)
            if kernel is None or kernel in kernels or self.live.isdisjoint(r.node for r in kernel):
                continue
            for other in kernels:
                if _can_share(other, kernel) and self._independent([*other, *kernel]):
                    other += kernel
                    self._add(other)
                    break
            else:
                kernels.append(kernel)
        return kernels


def _is_of_primitive(result: Result) -> bool:
    return any(node.target is sampled_dot.OPERATOR for node in result.nodes)


def _is_compared(node: Node) -> bool:
    views = [user for user in node.users if forms.is_tensor(user) and forms.reshaped_from(user)]
    return any(map(compares, node.users)) or any(map(_is_compared, views))


def _can_share(first: Kernel, second: Kernel) -> bool:
    def kind(result: Result) -> Hashable:
        return result.index, result.nnz, result.acc, is_backward(result.node)

    both = [*first, *second]
    mine, theirs = (
        {part for result in kernel for part in parts_of(result.term)} for kernel in (first, second)
    )
    return (
        len({result.key for result in both}) <= _MOST_RESULTS
        and len(set(map(kind, both))) == 1
        and all(result.kind != "peak" for result in both)
        and len({result.layout.heads for result in both}) == 1
        and len({result.layout.width for result in both if is_wide(result.term)}) <= 1
        and len(axes_of(both)) <= len(AXES)
        and (any(part.is_wide for part in mine & theirs) or second[0].key in {r.key for r in first})
    )


def _tell_why_unfused(node: Node) -> None:
    """Of a scatter of rows that is left to Inductor."""
    if is_backward(node) or not has_static_rows(node) or forms.columns_of(node) == 1:
        return
    if scatter := forms.scatter_of(node):
        source = forms.unreshaped(scatter.terms.source)
        name = (
            "an input"
            if source.op == "placeholder"
            else getattr(operation_of(source), "__name__", "a kernel")
        )
        reason = f"its messages are stored, as they come from {name}, and no kernel groups by its ids"
    else:
        reason = "it is no sum, mean or extreme of whole rows by one id each"
    choices.tell(choices.Choice("edges", choices.SCATTER, {}, remark=reason), node.meta.get("stack_trace"))


def plan(graph: Graph) -> list[Kernel]:
    scatters = {
        node: scatter for node in graph.nodes if forms.is_tensor(node) and (scatter := forms.scatter_of(node))
    }
    if not scatters and not any(
        forms.gather_of(node) or node.target is sampled_dot.OPERATOR for node in graph.nodes
    ):
        return []
    stored: set[Node] = set()
    while not (more := (chosen := _Plan(graph, scatters, stored)).must_be_stored()) <= stored:
        stored |= more
    for node in sorted(filter(forms.reduction_of, chosen.live - chosen.kernels.keys())):
        if node not in chosen.weighed:
            _tell_why_unfused(node)
    return chosen.merged()
