"""The nodes that an edge program could compute, each as a Result."""

import math
from collections.abc import Iterator, Set
from typing import Any

import torch
from torch.fx import Graph, Node

from sparse_dispatch.lowering.dtypes import FLOATS, accumulation_dtype
from sparse_dispatch.lowering.ir.expressions import Layout, dots_of, is_load, is_wide
from sparse_dispatch.lowering.passes.edges import forms
from sparse_dispatch.lowering.passes.edges.forms import Gather, Index, Scatter, Size, shape_of, value_of
from sparse_dispatch.lowering.passes.edges.lifting import Lifted, Lifter, is_dot, summed_dims
from sparse_dispatch.lowering.passes.edges.planned import Result, gathers_rows, indices_of
from sparse_dispatch.lowering.passes.pointwise import can_translate
from sparse_dispatch.lowering.primitives import sampled_dot, segment_reduce
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous

PRIMITIVES = (segment_reduce.OPERATOR, sampled_dot.OPERATOR)


def _accumulation_dtype(node: Node, *inputs: Node | None) -> torch.dtype | None:
    """None if no kernel can stand for the node."""
    dtypes = [value_of(n).dtype for n in (node, *inputs) if n]
    if 0 in shape_of(node) or not is_surely_contiguous(value_of(node)) or not set(dtypes) <= set(FLOATS):
        return None
    return accumulation_dtype(*dtypes)


def _alike(node: Node) -> list[Node]:
    """It, and the nearest nodes of its size that it is computed from. They may show its heads."""
    found = [node]
    for node in found:
        if len(found) < 16 and (forms.reshaped_from(node) or can_translate(node, torch.float64, True)):
            found += [x for x in node.all_input_nodes if forms.is_tensor(x) and _extent(x) == _extent(node)]
    return found


def _lifts(lifter: Lifter, terms: Gather, acc: torch.dtype) -> list[tuple[Layout, Lifted]]:
    """For each way to split a row into heads. The one that takes in most comes first."""
    tails = dict.fromkeys(shape_of(node)[1:] for node in _alike(terms.source))
    layouts = [
        Layout(math.prod(t[:split]), math.prod(t[split:])) for t in tails for split in range(len(t) + 1)
    ]
    found = [(layout, lifter.terms(terms, layout, acc)) for layout in dict.fromkeys(layouts)]
    # With a head for every column, any broadcast that fits would do, but no row would be read as vectors.
    return sorted(found, key=lambda pair: (not gathers_rows(pair[1].term), -len(pair[1].nodes)))


def _result(
    node: Node, kind: str, lifted: Lifted, layout: Layout, acc: torch.dtype, nnz: Size, **rest: Any
) -> Result:
    return Result(
        node, kind, lifted.term, layout, acc, nnz, nodes=lifted.nodes, covered=lifted.wide_nodes, **rest
    )


def scattered(lifter: Lifter, node: Node, scatter: Scatter) -> list[Result]:
    kind, index, terms, empty, start = scatter
    if not (acc := _accumulation_dtype(node, terms.source, terms.weights)) or index.nnz == 0:
        return []
    if any(x and lifter.is_overwritten(x.node) for x in (index, terms.by)):
        return []
    constant = empty if kind in ("max", "min") else None
    return [
        _result(node, kind, lifted, layout, acc, index.nnz, index=index, constant=constant, start=start)
        for layout, lifted in _lifts(lifter, terms, acc)
    ]


def summed_over_entries(lifter: Lifter, node: Node, grouped: Set[Index]) -> Result | None:
    """Such as the gradient of a parameter that all entries share. Rows are summed first."""
    source: Node = node.args[0]  # type: ignore[assignment]
    if summed_dims(node) != [0] or not (acc := _accumulation_dtype(node, source)):
        return None
    layout, lifted = _lifts(lifter, Gather(source, None), acc)[0]
    index = next((index for index in indices_of(lifted.term) if index in grouped), None)
    if index is None or not gathers_rows(lifted.term) or not (is_wide(lifted.term) or dots_of(lifted.term)):
        return None
    return _result(node, "sum", lifted, layout, acc, index.nnz, index=index, over_all_rows=True)


def _extent(node: Node) -> tuple[Size, Size]:
    shape = shape_of(node)
    return shape[:1], math.prod(shape[1:])


def narrow_followers(graph: Graph, powers: Set[Node]) -> Iterator[Node]:
    """The dots and these nodes, and what is computed from them number by number."""
    found: set[Node] = set()
    for node in graph.nodes:
        if not forms.is_tensor(node):
            continue
        inputs = [x for x in node.all_input_nodes if x in found and _extent(x) == _extent(node)]
        if inputs and forms.reshaped_from(node):
            found.add(node)
        elif node in powers or is_dot(node) or (inputs and can_translate(node, torch.float64, True)):
            found.add(node)
            yield node


def at_each_entry(lifter: Lifter, node: Node) -> Result | None:
    inputs = [x for x in node.all_input_nodes if forms.is_tensor(x) and value_of(x).is_floating_point()]
    if not (acc := _accumulation_dtype(node, *inputs)):
        return None
    layout = Layout(_extent(node)[1], 1)
    lifted = lifter.lift(node, layout, acc)
    if is_load(lifted.term) or (node.target in PRIMITIVES and lifted.nodes == {node}):
        return None
    return _result(node, "each", lifted, layout, acc, shape_of(node)[0])
