"""Keeps the number of ids in a batch of bags from ever causing a recompile.

Note [Ragged ids]
Dynamo fixes each size that is 0 or 1, so a few rare features soon use up its recompiles. Only a size that it
treats as data-dependent is never fixed, and it must be told so before it sees the input. So a frame that
turns out to pool its inputs is traced again, with their lengths marked. The marks are dropped where the new
graph would assume more than eager mode does, and altogether if the frame then fails or breaks elsewhere.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import GetItemSource, LocalSource
from torch._guards import CompileContext
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nested._internal.nested_tensor import NestedTensor

from sparse_dispatch._backend.dynamo import graphs, inputs, sizes
from sparse_dispatch._backend.dynamo.lookups import arguments_of, is_lookup
from sparse_dispatch._backend.dynamo.sharded import sharded_lookup
from sparse_dispatch._embeddings.functional import embedding_bag
from sparse_dispatch.lowering.torch_internals import version_of

_STATE = "sparse_dispatch_ragged"

Length = tuple[str, int]  # the name of an input's source, and a dimension
_COUNT = -1  # in place of a dimension, for an input that is an integer
_VALUES = -2  # and for the length of the values of a jagged tensor
_CUTS = ("split", "split_with_sizes", "narrow", "getitem")


class _Again(RestartAnalysis):
    pass


@dataclass
class _Frame:
    families: list[set[Length]] | None = None  # the lengths that each lookup needs to be equal, once known
    ending: Any = None  # how the first trace ended
    has_compiled: bool = False
    marked: dict[str, set[int]] = field(default_factory=dict)
    stand_ins: list[Tensor] = field(default_factory=list)  # Dynamo holds them weakly

    def mark(self, families: list[set[Length]]) -> None:
        self.families, self.marked = families, {}
        for name, dim in (length for family in families for length in family):
            self.marked.setdefault(name, set()).add(dim)


_current: ContextVar[_Frame | None] = ContextVar("ragged_ids", default=None)


def trace_frame(original: Callable[..., Any], signature: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
    log = signature.bind(*args, **kwargs).arguments[
        "speculation_log"
    ]  # which lasts for all traces of one frame
    frame = vars(log).setdefault(_STATE, _Frame())
    token, failure = _current.set(frame), None
    try:
        result = original(*args, **kwargs)
        if frame.has_compiled or not frame.marked:
            return result
    except _Again:
        log.clear()
        raise
    except Exception as error:
        if isinstance(error, RestartAnalysis) or not frame.marked:
            raise
        failure = error
    finally:
        _current.reset(token)
    frame.mark([])
    log.clear()
    restart = _Again(restart_reason="the code depends on the number of ids")
    vars(restart)["_torch_dynamo_tracer_output"] = getattr(failure, "_torch_dynamo_tracer_output", None)
    raise restart from None


def _list_holding(name: str) -> str:
    """Counts are marked by their list, so that those which have not changed yet are marked too."""
    return name.rpartition("[")[0] if name[-2:-1].isdigit() and name.endswith("]") else name


def input_variable(wrap: Callable[[Any, Any], Any], builder: Any, value: Any) -> Any:
    frame = _current.get()
    if frame and frame.marked and type(value) is Tensor and builder.name in frame.marked:
        return wrap(builder, _stand_in(frame, value, frame.marked[builder.name]))
    if frame and frame.marked and type(value) is NestedTensor and builder.name in frame.marked:
        return _jagged_variable(wrap, builder, value)
    if (
        frame
        and frame.marked
        and type(value) is int
        and value >= 0
        and _COUNT in frame.marked.get(_list_holding(builder.name), ())
    ):
        return inputs.any_count(builder, value)
    return wrap(builder, value)


def _jagged_variable(wrap: Callable[[Any, Any], Any], builder: Any, value: Any) -> Any:
    """Its values are marked only meanwhile, as they are the caller's."""
    before = dict(vars(value._values))
    vars(value._values).clear()
    torch._dynamo.decorators.mark_unbacked(value._values, 0)
    try:
        return wrap(builder, value)
    finally:
        value._values.__dict__ = before


def _stand_in(frame: _Frame, value: Tensor, dims: set[int]) -> Tensor:
    """It is no view, of which Dynamo would fix the offset and the base too."""
    with torch.inference_mode(value.is_inference()):
        stand_in = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        stand_in.requires_grad_(value.requires_grad)
    torch._dynamo.decorators.mark_unbacked(stand_in, sorted(dims))
    frame.stand_ins.append(stand_in)
    return stand_in


def _source_name(placeholder: Node) -> str | None:
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return None if source is None else str(source.name)


def _is_indexed_by_numbers(node: Node) -> bool:
    index = node.args[1] if graphs.name_of(node) == "getitem" else None
    return all(isinstance(i, int) for i in (index if isinstance(index, tuple) else (index,)))


def _is_cut_by_counts(node: Node) -> bool:
    """From a vector that holds the ids of many features."""
    if graphs.name_of(node) not in _CUTS or len(node.all_input_nodes) < 2:
        return False
    whole, *counts = map(graphs.example_of, node.all_input_nodes)
    return isinstance(whole, Tensor) and whole.dim() == 1 and all(isinstance(x, torch.SymInt) for x in counts)


def _lengths(node: Node, outer: dict[Node, Node]) -> set[Length]:
    """Those of the inputs that the last size of this node seems to be."""
    found, seen, stack = set[Length](), set[Node](), [node]
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        example = graphs.example_of(node)
        if node in outer:  # an input of a checkpointed region
            stack.append(outer[node])
        elif isinstance(example, torch.SymInt):
            if node.op == "placeholder" and isinstance(
                node.meta["grapharg"].source, LocalSource | GetItemSource
            ):
                found.add((_list_holding(node.meta["grapharg"].source.name), _COUNT))
            stack += [x for x in node.all_input_nodes if isinstance(graphs.example_of(x), torch.SymInt)]
        elif node.op == "placeholder" and (name := _source_name(node)):
            # A stand-in would hide which other inputs a write reaches.
            found |= set() if version_of(example) or not example.dim() else {(name, example.dim() - 1)}
        elif _is_cut_by_counts(node):
            stack += node.all_input_nodes
        elif _is_indexed_by_numbers(node) or graphs.name_of(node) == "unbind":
            stack += [x for x in node.all_input_nodes[:1] if _keeps_last_size(node, x)]
        elif isinstance(example, Tensor):
            stack += [
                x
                for x in node.all_input_nodes
                if graphs.is_dense(x) and _are_alike(graphs.example_of(x), example)
            ]
    return found


def _keeps_last_size(node: Node, source: Node) -> bool:
    if graphs.name_of(node) == "unbind":
        return bool((node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)) == 0)
    return graphs.is_dense(source) or graphs.name_of(source) == "unbind" or _is_cut_by_counts(source)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and all(
        statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True)
    )


def _lookups(nodes: list[Node]) -> Iterator[tuple[Any, Any, bool]]:
    """The ids and weights of each, and whether it pools them."""
    for node in nodes:
        if node.target is sharded_lookup:
            _, ids, offsets, weights, _ = node.args
            yield ids, weights, offsets is not None
        elif is_lookup(node):
            given = arguments_of(node)
            ids = given.get("input") or given["indices"]
            yield ids, given.get("per_sample_weights"), node.target is embedding_bag


def _families(graph: GraphModule) -> list[set[Length]]:
    nodes = list(graphs.all_nodes(graph))
    outer = {
        inner: x for node in nodes for x in node.all_input_nodes for inner in graphs.region_inputs(node, x)
    }
    bags, rows, sequences, has_few = [], list[set[Length]](), list[set[Length]](), False
    for ids, weights, pools in _lookups(nodes):
        example = graphs.example_of(ids)
        if example.is_nested:
            names = [_source_name(x) for x in (ids, weights) if x is not None and x.op == "placeholder"]
            bags.append({(name, _VALUES) for name in names if name and pools})
        elif pools:
            lengths = _lengths(ids, outer)
            bags.append(lengths | _lengths(weights, outer) if weights and lengths else lengths)
        elif example.dim():
            (rows if example.dim() == 1 else sequences).append(_lengths(ids, outer))
            has_few |= statically_known_true(example.size(-1) < 2)
    # The ids of an `nn.Embedding` are mostly one for each sample, until a recompile shows that they are not.
    # A single sequence is a language model's, whose other layers are better off knowing its length.
    rows += sequences if len(set(map(frozenset, filter(None, sequences)))) > 1 else []
    is_recompile = bool(getattr(CompileContext.current_compile_id(), "frame_compile_id", 0))
    return list(filter(None, bags + (rows if has_few and is_recompile else [])))


def _misused(graph: GraphModule, shape_env: Any, families: list[set[Length]]) -> set[Length]:
    """The lengths of which the graph assumes that they do not broadcast, or cannot be squeezed away."""
    wanted, lengths = set[Length]().union(*families), dict[sympy.Symbol, Length]()
    for node in graph.graph.find_nodes(op="placeholder"):
        name, example = _source_name(node) or "", graphs.example_of(node)
        found = (
            {(name, dim): n for dim, n in enumerate(example.shape)}
            if graphs.is_dense(node)
            else {(_list_holding(name), _COUNT): example}
        )
        if isinstance(example, NestedTensor):
            found = {(name, _VALUES): example._values.size(0)}
        lengths |= {
            n.node._expr: key for key, n in found.items() if key in wanted and isinstance(n, torch.SymInt)
        }
    misused = set[Length]()
    assertions = [x.expr for found in shape_env.deferred_runtime_asserts.values() for x in found]
    for equation in (equation for x in assertions for equation in x.atoms(sympy.Eq)):
        sides = {lengths.get(side) for side in equation.args}
        is_total = any(side.is_Add and len(side.free_symbols) > 1 for side in equation.args)  # of a split
        if not (is_total or any(sides <= family for family in families)):
            misused |= {lengths[symbol] for symbol in equation.free_symbols if symbol in lengths}
    if any(sizes.may_squeeze(node, set(lengths)) for node in graphs.all_nodes(graph)):
        misused |= set(lengths.values())
    return misused


def before_compiling(output: Any, graph: GraphModule) -> None:
    """Raises to have the frame traced again; see Note [Ragged ids]."""
    if (frame := _current.get()) is None:
        return
    reason = output.compile_subgraph_reason
    ending = reason.graph_break and [(x.filename, x.lineno) for x in reason.user_stack]
    if frame.families is None:
        frame.ending, may_vary = ending, torch._dynamo.config.automatic_dynamic_shapes
        frame.mark(_families(graph) if may_vary or not torch._dynamo.config.assume_static_by_default else [])
        if frame.marked:
            raise _Again(restart_reason="the number of ids may vary")
    elif frame.marked and ending != frame.ending:
        frame.mark([])
        raise _Again(restart_reason="the code depends on the number of ids")
    elif frame.marked and (misused := _misused(graph, output.shape_env, frame.families)):
        frame.mark([family for family in frame.families if family.isdisjoint(misused)])
        raise _Again(restart_reason="the number of ids is tied to another size")
    frame.has_compiled = True
