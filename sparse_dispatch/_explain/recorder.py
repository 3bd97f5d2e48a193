"""Runs graphs and eager operators, and notes what each costs."""

import contextlib
import operator as operators
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from sparse_dispatch._core.fallback import Fallback
from sparse_dispatch._explain import calibration, dynamo, sources
from sparse_dispatch._explain import operators as costs
from sparse_dispatch._explain.holdings import plain_parts
from sparse_dispatch._explain.keeping import Keeper
from sparse_dispatch._explain.records import EAGER, GENERATED, Kernel, Note
from sparse_dispatch._explain.symbols import Symbols
from sparse_dispatch.lowering.cost import choices, dense
from sparse_dispatch.lowering.cost.formula import Cost, Spec, size_of, total
from sparse_dispatch.lowering.torch_internals import (
    current_backward_pass,
    is_traced,
    leaves,
    map_instances,
    storage_of,
    without_torch_function,
)

_REMEDIES = {
    "a dense copy": "use an operator that has a sparse rule, or call to_dense() if the copy is meant",
    "stock sparse tensors": "use an operator that has a sparse rule, or call it on unwrap(x)",
    "a dense gradient for a computed table": "look up the parameter itself, and compute on the rows found",
}


def _tensors(x: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(x) if isinstance(leaf, Tensor)]


def _is_view(node: Node) -> bool:
    is_reshape = node.target is torch.ops.aten.reshape.default or node.target is operators.getitem
    return (
        node.op == "call_function"
        and bool(node.all_input_nodes)
        and (is_reshape or dense.is_free(node.target))
    )


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if _is_view(node) else node


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if _is_view(user) else [user]


class _Run:
    """Consecutive nodes whose code Inductor generates. What only they read is never stored."""

    def __init__(self, source: str) -> None:
        self.source, self.seconds = source, 0.0
        self.nodes: dict[Node, tuple[Cost, bool]] = {}  # and whether it writes to an argument
        self.reads: dict[Node, tuple[Spec, Any]] = {}

    def cost(self) -> Cost:
        targets = {_base(node.all_input_nodes[0]) for node, (_, in_place) in self.nodes.items() if in_place}
        written = [
            cost.bytes_written
            for node, (cost, in_place) in self.nodes.items()
            if in_place or node in targets or any(reader not in self.nodes for reader in _readers(node))
        ]
        return total(cost for cost, _ in self.nodes.values())._replace(
            bytes_read=sum(size for _, size in self.reads.values()),
            bytes_written=sum(written),
            parameter_bytes=size_of([x for x, _ in self.reads.values() if x.is_parameter]),
        )


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device, self.symbols, self.keeper = device, Symbols(), Keeper()
        self.kernels: list[Kernel] = []
        self.choices: list[tuple[str, choices.Choice]] = []
        self.fallbacks: list[Note] = []
        self.breaks: list[Note] = []
        self.names: dict[int, str] = {}
        self.parameters: dict[int, Tensor] = {}  # by the storage of their values
        self.used: dict[int, Tensor] = {}
        self._traces: dict[Fallback, str | None] = {}
        self._is_at_boundary, self._source, self._ran_densely = False, "", False

    def know(self, name: str, x: Tensor, is_parameter: bool = False) -> None:
        if id(x) not in self.names:
            self.names[id(x)] = name
            self.symbols.name_input(name, x)
        if is_parameter or isinstance(x, nn.Parameter):
            self.parameters[storage_of(plain_parts(x)[0])] = x

    def spec(self, x: Tensor) -> Spec:
        memory = storage_of(plain_parts(x)[0])
        if memory in self.parameters:
            self.used[memory] = self.parameters[memory]
        return self.symbols.spec(x, memory in self.parameters)

    def see_inputs(self, graph: GraphModule, inputs: Sequence[Any]) -> None:
        for node, x in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            if isinstance(x, Tensor) and not is_traced(x):
                self.keeper.keep(x)
                if isinstance(x, nn.Parameter):
                    self.know(re.sub(r"^[lg]_|(self|modules|parameters)_", "", node.name), x)

    def see_lowered(self, graph: GraphModule) -> None:
        self._traces |= dynamo.fallback_traces(graph)

    def see_break(self, message: str, stack: Any) -> None:
        parts = re.split(r"\n\s*(Explanation|Hint|Developer debug context): ?", message)
        texts = {
            key: " ".join(text.split())
            for key, text in reversed([*zip(parts[1::2], parts[2::2], strict=True)])
        }
        cause = ". ".join(filter(None, [parts[0].strip().partition("\n")[0], texts.get("Explanation")]))
        note = Note(
            sources.in_stack(stack), cause, texts.get("Hint") or "move it out of the compiled function"
        )
        if note not in self.breaks:
            self.breaks.append(note)

    def see_fallback(self, fallback: Fallback) -> None:
        source = sources.in_trace(self._traces.get(fallback)) if self._is_at_boundary else sources.here()
        cause = f"{fallback.operation} has no sparse rule for these arguments, and uses {fallback.route}"
        note = Note(source, cause, _REMEDIES.get(fallback.route, _REMEDIES["a dense copy"]))
        if note not in self.fallbacks:
            self.fallbacks.append(note)

    def see_choice(self, choice: choices.Choice, stack_trace: str | None) -> None:
        self._ran_densely |= choice.question == "kernel" and choice.chosen == choices.DENSE
        is_made_in_call = choice.question in ("kernel", "mask")
        found = self._source if is_made_in_call else sources.in_trace(stack_trace), choice
        if found not in self.choices:
            self.choices.append(found)

    @contextlib.contextmanager
    def at_boundary(self) -> Iterator[None]:
        """Taking a graph's sparse inputs apart is no work of the user's."""
        before, self._is_at_boundary = self._is_at_boundary, True
        try:
            yield
        finally:
            self._is_at_boundary = before

    def _call(self, operator: Any, args: Any, kwargs: Any, source: str) -> tuple[Any, float]:
        self._source, self._ran_densely = source, False
        self.keeper.before(operator, args, kwargs)
        start = calibration.now(self.device)
        result = costs.call(operator, args, kwargs)
        seconds = calibration.now(self.device) - start
        self.keeper.after((args, kwargs), result)
        inputs, outputs = ([plain_parts(x)[0] for x in _tensors(group)] for group in ((args, kwargs), result))
        self.symbols.follow(inputs, outputs, costs.counted_by(operator))
        return result, seconds

    def _add(self, name: str, source: str, fused: list[str], cost: Cost, seconds: float) -> None:
        phase = "forward" if current_backward_pass() < 0 else "backward"
        last = self.kernels[-1] if self.kernels else None
        if last and name == EAGER and (last.phase, last.name, last.source) == (phase, name, source):
            last.fused, last.calls = last.fused + fused, last.calls + 1
            last.symbolic, last.seconds = total([last.symbolic, cost]), (last.seconds or 0) + seconds
        else:
            self.kernels.append(Kernel(phase, name, source, fused, cost, seconds=seconds))

    def _add_operator(self, operator: Any, args: Any, kwargs: Any, result: Any, seconds: float) -> None:
        name, fused, cost = costs.describe(
            operator, args, kwargs, result, self.spec, self.symbols.of, self._ran_densely
        )
        self._add(name, self._source, fused, cost, seconds)

    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any:
        tensors = _tensors((args, kwargs))
        if any(map(is_traced, tensors)):
            return operator(*args, **kwargs)
        with without_torch_function():
            is_work = not (self._is_at_boundary or dense.is_free(operator))
            result, seconds = self._call(operator, args, kwargs, sources.here() if is_work else "")
            if is_work and any(x.numel() > 1 for x in (*tensors, *_tensors(result))):
                self._add_operator(operator, args, kwargs, result, seconds)
        return result

    def _finish(self, run: _Run | None) -> None:
        if run is not None and (cost := run.cost()).bytes_written != 0:
            self._add(
                GENERATED, run.source, costs.plain_names(n.target for n in run.nodes), cost, run.seconds
            )

    def _extend(self, run: _Run, node: Node, args: Any, kwargs: Any, result: Any) -> None:
        specs = map_instances(Tensor, self.spec, (result, args, kwargs))
        nodes = [
            n
            for n, x in zip(leaves((node.args, node.kwargs)), leaves(specs[1:]), strict=True)
            if isinstance(x, Spec)
        ]
        owners = dict(zip([x for x in leaves(specs[1:]) if isinstance(x, Spec)], nodes, strict=True))
        for x, size in dense.reads_of(node.target, *specs):
            if _base(owners[x]) not in run.nodes:
                known = run.reads.setdefault(_base(owners[x]), (x, size))
                if self.symbols.evaluate(size) > self.symbols.evaluate(known[1]):
                    run.reads[_base(owners[x])] = x, size
        run.nodes[node] = costs.dense_cost(node.target, *specs), dense.name_of(node.target).endswith("_")

    def run_graph(self, graph: GraphModule, inputs: list[Any]) -> Any:
        nodes, run = list(graph.graph.nodes), None
        values = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        last_reader = {x: node for node in nodes for x in node.all_input_nodes}
        with without_torch_function(), torch.no_grad():
            for node in nodes[:-1]:
                if node.op == "get_attr":
                    values[node] = operators.attrgetter(node.target)(graph)
                elif node.op == "call_function":
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    source = sources.of_node(node)
                    values[node], seconds = self._call(node.target, args, kwargs, source)
                    if _is_view(node) or dense.is_free(node.target):
                        pass
                    elif dense.is_fused(node.target):
                        run = run or _Run(source)
                        run.source, run.seconds = run.source or source, run.seconds + seconds
                        self._extend(run, node, args, kwargs, values[node])
                    else:
                        self._finish(run)
                        self._add_operator(node.target, args, kwargs, values[node], seconds)
                        run = None
                    for x in node.all_input_nodes:
                        if last_reader[x] is node:
                            del values[x]
            self._finish(run)
        return map_arg(nodes[-1].args[0], values.__getitem__)
