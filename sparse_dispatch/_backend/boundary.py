"""Gives a graph plain tensors in place of its sparse inputs and outputs, and converts around each call."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.inputs import sparse_input
from sparse_dispatch._backend.parts import Form, assemble_input, disassemble
from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.fallback import Fallback, announce
from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.results import hand_out, own_pattern
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.dtypes import INDICES
from sparse_dispatch.lowering.torch_internals import (
    outside_every_mode,
    storage_of,
    torch_function_is_enabled,
    version_of,
    with_torch_function,
)

Compiled = Callable[..., Any]


class _Output(NamedTuple):
    form: Form
    native: bool


def _flatten_outputs(graph: Graph) -> list[_Output | None]:
    output = graph.output_node()
    flat: list[Any] = []
    forms: list[_Output | None] = []
    with graph.inserting_before(output):
        results: Any = output.args[0]
        for result in results:
            if (example := graphs.sparse_example(result)) is None:
                flat.append(result)
                forms.append(None)
                continue
            form, parts = Form.of(example._pattern), graph.call_function(disassemble, (result,))
            flat += [graph.call_function(operator.getitem, (parts, i)) for i in range(form.part_count)]
            forms.append(_Output(form, graphs.is_native(result)))
    output.args = (tuple(flat),)
    return forms


def _carrying(shape: Sequence[int], like: Tensor) -> Tensor:
    return like.new_empty((0, *shape))


def _lasting_parts(a: Tensor) -> set[int]:
    """The numbers of those that a call passes as they are. A copy has a new address each time."""

    def parts() -> list[Tensor]:
        wrapped: Any = wrap_tensor(a if isinstance(a, SparseTensor) else a.detach(), wait=False)
        return [wrapped._stored, *wrapped._pattern.index_parts]

    with outside_every_mode(), with_torch_function():
        pairs = enumerate(zip(parts(), parts(), strict=True))
        return {i for i, (x, y) in pairs if x.is_contiguous() and storage_of(x) == storage_of(y)}


def _flatten_input(graph: Graph, placeholder: Node, body: Node, value: Tensor) -> list[Tensor]:
    """Replaces the placeholder by those of its values and indices, and returns their examples."""
    described = sparse_input(placeholder)
    examples = described.make_parts()
    if described.has_dynamic_shape:  # Dynamo drops the input of a size that it can derive from others
        examples.append(_carrying(described.sparse_shape, examples[0]))
    static = _lasting_parts(value) if graphs.is_static(placeholder, value) else set()
    with graph.inserting_before(placeholder):
        values, *indices = (graphs.add_part(placeholder, i, x, i in static) for i, x in enumerate(examples))
    shape = indices.pop() if described.has_dynamic_shape else described.sparse_shape
    arguments = (*described.signature.form, shape, indices, described.relies_on_coalesced, values)
    with graph.inserting_before(body):
        assembled = graph.call_function(assemble_input, arguments)
    assembled.meta["example_value"] = None  # without one, a method call on it bypasses AOTAutograd's cache
    placeholder.replace_all_uses_with(assembled)
    graph.erase_node(placeholder)
    return examples


def _adapt(
    compiled: Compiled,
    sparse_inputs: dict[int, bool],
    outputs: Sequence[_Output | None],
    fallbacks: set[Fallback],
    reads_indices: bool,
) -> Compiled:
    def call(*inputs: Any) -> Any:
        for fallback in fallbacks:
            announce(fallback)
        flat, copies, operands = list(inputs), [], []
        for position, has_dynamic_shape in reversed(sparse_inputs.items()):
            a: Any = wrap_tensor(inputs[position], wait=False)
            values, pattern = values_of(a), hand_out(a) if reads_indices else a._pattern
            operands.append(a)
            if not values.is_contiguous():
                values = values.contiguous()
                copies.append((a._stored, values, version_of(values)))
            shape = [_carrying(pattern.shape, values)] if has_dynamic_shape else []
            indices = (pattern if pattern.is_contiguous else pattern.mapped(Tensor.contiguous)).index_parts
            flat[position : position + 1] = values, *indices, *shape
        results = compiled(*flat)
        for original, copy, version in copies:
            if version is None or version != version_of(copy):
                original.copy_(copy.detach())
        if not any(outputs):
            return results
        remaining = iter(results)
        parts = [list(itertools.islice(remaining, x.form.part_count if x else 1)) for x in outputs]
        dense = [x[0] for x, output in zip(parts, outputs, strict=True) if output is None]
        held = _storages_held_by_the_user([*inputs, *dense], operands)
        pairs = zip(outputs, parts, strict=True)
        return tuple(_rebuilt(output, x, held, operands) if output else x[0] for output, x in pairs)

    def call_with_rules(*inputs: Any) -> Any:
        # Dynamo turns __torch_function__ off around a graph in which it inlined that of another subclass.
        if torch_function_is_enabled():
            return call(*inputs)
        with with_torch_function():
            return call(*inputs)

    return call_with_rules if sparse_inputs or fallbacks or any(outputs) else compiled


def _storages_held_by_the_user(tensors: Sequence[Any], operands: Sequence[SparseTensor]) -> set[int]:
    dense = [x for x in tensors if isinstance(x, Tensor) and not is_sparse(x) and x.dtype in INDICES]
    borrowed = [t for a in operands if a._pattern.borrowed for t in a._pattern.index_parts]
    return set(map(storage_of, dense + borrowed))


def _rebuilt(
    output: _Output, parts: Sequence[Any], held: set[int], operands: Sequence[SparseTensor]
) -> Tensor:
    """A graph returns its inputs' indices as they are; see Note [Owned and borrowed indices]."""
    values, pattern = parts[0], output.form.pattern(*parts[1:])
    if output.native:
        return unwrap_tensor(from_values(pattern, values))  # which copies them
    if not held.isdisjoint(map(storage_of, pattern.index_parts)):
        pattern = dataclasses.replace(pattern, borrowed=True)
    own_pattern(a := from_values(pattern, values), operands)
    return a


def flatten(module: GraphModule, inputs: Sequence[Any]) -> tuple[list[Any], Callable[[Compiled], Compiled]]:
    """Changes the graph. Returns its new example inputs, and what restores the old signature."""
    graph = module.graph
    fallbacks = graphs.fallbacks_in(module)
    reads_indices = any(graphs.name_of(node).endswith("indices") for node in graphs.all_nodes(module))
    # Outputs first: they may be what relies on an input being coalesced.
    outputs = _flatten_outputs(graph)
    placeholders = graph.find_nodes(op="placeholder")
    body = next(node for node in graph.nodes if node.op != "placeholder")
    flat_inputs, sparse_inputs = [], {}
    for position, (placeholder, example) in enumerate(zip(placeholders, inputs, strict=True)):
        if graphs.sparse_example(placeholder) is None:
            flat_inputs.append(example)
        else:
            sparse_inputs[position] = sparse_input(placeholder).has_dynamic_shape
            flat_inputs += _flatten_input(graph, placeholder, body, example)
    graph.lint()
    module.recompile()
    return flat_inputs, lambda compiled: _adapt(compiled, sparse_inputs, outputs, fallbacks, reads_indices)
