"""Reading and editing the graphs that Dynamo makes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node

from sparse_dispatch._backend.constructors import CONSTRUCTORS, eye, sparsify
from sparse_dispatch._core.fallback import Fallback
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.functional import LOOKUPS
from sparse_dispatch.lowering.torch_internals import leaves, writes_to_an_argument

# As `name_of` gives them.
DENSE_PRODUCTS = ("matmul", "linalg_matmul", "mm", "bmm")
MATRIX_PRODUCTS = ("matmul", "linalg_matmul", "mm", "spmm", "_sparse_mm")

_COMPARISONS = {
    f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge")
}  # as torch 2.11 has them
_STATIC = "_dynamo_static_input_type"
_MAKERS = (sparsify, eye, *CONSTRUCTORS.values(), *LOOKUPS.values())


def sparse_example(node: object) -> SparseTensor | None:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return example if isinstance(example, SparseTensor) else None


def name_of(node: Node) -> str:
    if node.op == "call_method":
        return _COMPARISONS.get(str(node.target), str(node.target))
    module = getattr(node.target, "__module__", None) or ""
    is_known = node.op == "call_function" and module.partition(".")[0] in ("torch", "_operator")
    return getattr(node.target, "__name__", "") if is_known else ""


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_dense(node: Any) -> bool:
    return isinstance(example_of(node), Tensor) and sparse_example(node) is None


def is_pure(node: Node) -> bool:
    """Not an operation in place, nor a change of mode, which has no tensor for a result."""
    if node.op == "call_method" and isinstance(example_of(node), Tensor):  # `to` and others may return self
        return not name_of(node).endswith("_")
    results = leaves(example_of(node))
    inputs = [example_of(x) for x in node.all_input_nodes]
    return not writes_to_an_argument(node.target) and all(
        isinstance(y, Tensor | torch.SymInt | torch.SymBool | int) and not any(y is x for x in inputs)
        for y in results
    )


def is_sparse_work(node: Node) -> bool:
    return node.target in _MAKERS or any(sparse_example(n) is not None for n in node.all_input_nodes)


def all_nodes(module: GraphModule) -> Iterator[Node]:
    return (node for m in module.modules() if isinstance(m, GraphModule) for node in m.graph.nodes)


def has_sparse_work(module: GraphModule) -> bool:
    return any(map(is_sparse_work, all_nodes(module)))


def fallbacks_in(module: GraphModule) -> set[Fallback]:
    return {fallback for node in all_nodes(module) for fallback in node.meta.get("sparse_fallbacks", ())}


def is_native(node: Node) -> bool:
    """Whether eager mode would have a native tensor here: nothing wrapped went into it."""
    if node.target == "_leaving_graph_as":
        return bool(node.kwargs["native"])
    if "sparse_native" not in node.meta:
        sources = [n for n in node.all_input_nodes if _holds_sparse(n)]
        node.meta["sparse_native"] = all(map(is_native, sources))
    return bool(node.meta["sparse_native"])


def _holds_sparse(node: Node) -> bool:
    return any(isinstance(x, SparseTensor) for x in leaves(node.meta.get("example_value")))


def is_static(placeholder: Node, value: Tensor) -> bool:
    """As Dynamo decides for a dense input: a parameter, a module's tensor, or one that the user marked."""
    is_marked = isinstance(value, torch.nn.Parameter) or hasattr(value, _STATIC)
    source = placeholder._dynamo_source  # type: ignore[attr-defined]
    return is_marked or bool(source and source.guard_source.is_unspecialized_nn_module())


def add_part(placeholder: Node, number: int, example: Tensor, static: bool = False) -> Node:
    """A CUDA graph reads a `static` one in place, and is recorded again if its address changes."""
    part = placeholder.graph.placeholder(f"{placeholder.name}_part{number}")
    part.meta["example_value"] = example
    part.meta["tensor_dict"] = {_STATIC: "unguarded"} if static else {}
    part._dynamo_source = AttrSource(placeholder._dynamo_source, f"part{number}")  # type: ignore[attr-defined]
    return part


def may_require_grad(node: Node) -> bool:
    examples = leaves(node.meta.get("example_value"))
    return any(isinstance(x, Tensor) and x.requires_grad for x in examples)


def fake_like(x: Tensor) -> Tensor:
    fake: Tensor = TracingContext.get().fake_mode.from_tensor(x, static_shapes=True)  # type: ignore[union-attr]
    return fake


def checkpointed_region(node: Node) -> GraphModule | None:
    if getattr(node.target, "__name__", None) != "tag_activation_checkpoint":
        return None
    region: GraphModule = getattr(node.graph.owning_module, node.args[0].target)  # type: ignore[union-attr, arg-type]
    return region


def region_inputs(call: Node, argument: Node) -> list[Node]:
    """What an argument is called inside a checkpointed region; nothing for any other call."""
    region = checkpointed_region(call)
    inner = [] if region is None else region.graph.find_nodes(op="placeholder")
    return [
        placeholder for placeholder, given in zip(inner, call.args[1:], strict=False) if given is argument
    ]


def add_region_input(call: Node, argument: Node) -> Node:
    region = checkpointed_region(call)
    assert region is not None
    with region.graph.inserting_after(region.graph.find_nodes(op="placeholder")[-1]):
        placeholder = region.graph.placeholder(argument.name)
    placeholder.meta["example_value"] = argument.meta["example_value"]
    call.args = (*call.args, argument)
    return placeholder


def recompile(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            part.recompile()


def _tensors_in(module: GraphModule) -> Iterator[Tensor]:
    return (x for node in all_nodes(module) for x in leaves(example_of(node)) if isinstance(x, Tensor))


def runs_on_cpu(module: GraphModule) -> bool:
    return all(x.is_cpu for x in _tensors_in(module))


def has_complex_tensors(module: GraphModule) -> bool:
    return any(x.dtype.is_complex for x in _tensors_in(module))


def copy_of(module: GraphModule) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    for placeholder in module.graph.find_nodes(op="placeholder"):
        copies[placeholder]._dynamo_source = placeholder._dynamo_source
    copy = GraphModule(module, graph)
    copy.meta = dict(module.meta)
    for name, value in vars(module).items():
        vars(copy).setdefault(name, value)
    return copy
