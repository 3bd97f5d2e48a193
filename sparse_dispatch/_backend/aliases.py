"""Keeps what eager mode shares, and no more, across the boundary of a graph; see Note [Views].

A graph takes and returns plain tensors, which know nothing of views. So an output that is a view of an input,
or of another output, is taken again after the call, and a write to an input is announced to its views. An
input that may get another pattern is returned too, and overwritten after the call.
"""

import collections
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.dynamo.graphs import is_native, sparse_example
from sparse_dispatch._core.autograd import from_values, values_of
from sparse_dispatch._core.fallback import users_stack_level
from sparse_dispatch._core.inplace import overwrite, record_write
from sparse_dispatch._core.layout import COO, is_sparse
from sparse_dispatch._core.lost_writes import LOST_WRITE
from sparse_dispatch._core.native import unwrap_tensor, wrap_tensor
from sparse_dispatch._core.tensor import Contents, SparseTensor
from sparse_dispatch._core.views import share_memory
from sparse_dispatch.lowering.torch_internals import native_coo_parts, version_of, with_torch_function

Compiled = Callable[..., Any]
_STOCK_VIEWS = ("t", "transpose", "swapdims", "swapaxes", "adjoint", "detach")


def _root(node: Any) -> Contents | None:
    example = sparse_example(node)
    return None if example is None else example._contents.root


def _is_written(node: Node) -> bool:
    """At any time, by a rule or through `values()`."""
    root = _root(node)
    return root is not None and bool(root.writes or version_of(root.values))


def _outputs(graph: Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def _copy_as_stock_does(graph: Graph) -> None:
    """Only where somebody could tell, so that a product still reads a transpose's source."""
    returned = set(map(_root, _outputs(graph)))
    for node in list(graph.nodes):
        if node.meta.pop("sparse_copy", False):
            is_built = not any(map(_root, node.all_input_nodes))
            is_told_apart = _root(node) in returned or any(map(_is_written, (node, *node.all_input_nodes)))
            if _root(node).writes if is_built else is_told_apart:  # type: ignore[union-attr]
                with graph.inserting_after(node):
                    copy = graph.call_method("clone", (node,))
                copy.meta = {"example_value": node.meta["example_value"], "sparse_native": True}
                node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)


def _aliased(node: Node) -> Node | None:
    """The node whose tensor this one gives, or gives a view of that can be taken outside the graph too."""
    root, example = _root(node), sparse_example(node)
    source = next((n for n in node.all_input_nodes if root is not None and _root(n) is root), None)
    if source is None or example is None or is_native(source) != is_native(node):
        return None
    if sparse_example(source) is example:
        return source
    is_stock_view = graphs.name_of(node) in _STOCK_VIEWS or node.target is getattr
    if is_native(node) and not (
        is_stock_view and example._pattern.layout != COO and not example.requires_grad
    ):
        return None
    can_leave = all(isinstance(graphs.example_of(n), Tensor | torch.SymInt) for n in node.all_input_nodes)
    return source if can_leave and graphs.is_pure(node) else None


def _origin(node: Node) -> Node:
    while (source := _aliased(node)) is not None:
        node = source
    return node


def _as_selection(x: Tensor) -> Tensor:
    if isinstance(x, SparseTensor):
        x._contents.root.is_selection = True
    return x


def _take_views_outside(module: GraphModule) -> Compiled | None:
    """Changes the graph's outputs. Returns what gives the old ones, from its inputs and the new ones."""
    graph, outputs = module.graph, _outputs(module.graph)
    sparse = [node for node in outputs if _root(node) is not None]
    origins = collections.Counter(map(_origin, sparse))
    shared = {node for node, count in origins.items() if count > 1 or node.op == "placeholder"}
    if not (shared or any(_root(node).is_selection for node in sparse)):  # type: ignore[union-attr]
        return None
    after, kept = Graph(), list[Node]()
    known = {
        node: after.placeholder(f"input{i}") for i, node in enumerate(graph.find_nodes(op="placeholder"))
    }
    results = after.placeholder("results")

    def outside(node: Node) -> Node:
        if node in known:
            return known[node]
        example, source = sparse_example(node), _aliased(node) if _origin(node) in shared else None
        if source is None or example is None:
            found = after.call_method("__getitem__", (results, len(kept)))
            kept.append(node)
            if example is not None and example._contents.root.is_selection:
                found = after.call_function(_as_selection, (found,))
        elif sparse_example(source) is example:
            found = outside(source)
        else:
            found = after.node_copy(node, outside)
            found.meta, found.type = {}, None
            if graphs.may_require_grad(source) and not example.requires_grad:  # taken under no_grad
                found = after.call_method("detach", (found,))
        known[node] = found
        return found

    after.output(torch.fx.map_arg(tuple(outputs), outside))
    graph.output_node().args = (tuple(kept),)
    return GraphModule({}, after).forward


def _unread_writes(graph: Graph) -> set[Contents]:
    """The roots whose last use in the graph is a write."""
    is_written: dict[Any, bool] = {}
    for node in graph.nodes:
        is_written |= {_root(n): _root(n) in node.meta.get("sparse_writes", ()) for n in node.all_input_nodes}
    return {root for root, last in is_written.items() if last}


def _overlap(a: Tensor, b: Any) -> bool:
    if isinstance(a, SparseTensor) and isinstance(b, SparseTensor) and a._contents.root is b._contents.root:
        return True
    return isinstance(b, Tensor) and b.numel() > 0 and share_memory(_values(a), _values(b))


def _values(x: Tensor) -> Tensor:
    if isinstance(x, SparseTensor):
        return x._stored
    return x if not is_sparse(x) else native_coo_parts(x)[1] if x.layout == COO else x.detach().values()


def _eagerly(module: GraphModule) -> Compiled:
    is_unwrapped = [_root(node) is not None and is_native(node) for node in _outputs(module.graph)]

    def call(*inputs: Any) -> Sequence[Any]:
        results = module.forward(*(wrap_tensor(x) if isinstance(x, Tensor) else x for x in inputs))
        return [unwrap_tensor(x) if native else x for x, native in zip(results, is_unwrapped, strict=True)]

    return call


def _announce_write(a: Tensor, was_read: bool) -> None:
    if not isinstance(a, SparseTensor):
        return
    if a._contents.shares_values:
        record_write(a)
    else:
        with torch.no_grad():
            overwrite("a compiled graph", a, a)
    if was_read:
        a._stored  # noqa: B018


def _store(a: SparseTensor, result: SparseTensor) -> None:
    """Only the data can tell whether the pattern stayed, and with it all that was derived from it."""
    old, new = a._pattern, result._pattern
    with torch.set_grad_enabled(result.requires_grad):
        if old.block == new.block and old.indices and all(map(torch.equal, old.indices, new.indices)):
            result = from_values(old, values_of(result))
        overwrite("a compiled graph", a, result)


def keep_aliases(module: GraphModule) -> Callable[[Compiled], Compiled]:
    """Changes the graph. Returns what restores its outputs, and finishes its writes."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            _copy_as_stock_does(part.graph)
    unread = _unread_writes(module.graph)
    placeholders = dict(enumerate(module.graph.find_nodes(op="placeholder")))
    written = {i: _root(node) not in unread for i, node in placeholders.items() if _is_written(node)}
    loses_write = any(root.is_selection for root in unread)
    take_views = _take_views_outside(module)
    graphs.recompile(module)
    if not (written or loses_write or take_views):
        return lambda compiled: compiled
    # The graph was traced for inputs that share nothing.
    eager = _eagerly(graphs.copy_of(module)) if written else None
    rebuilt = [i for i in written if not _root(placeholders[i]).is_graph_input]  # type: ignore[union-attr]
    outputs = _outputs(module.graph)
    module.graph.output_node().args, count = ((*outputs, *(placeholders[i] for i in rebuilt)),), len(outputs)
    module.recompile()

    def call(compiled: Compiled, *inputs: Any) -> Any:
        with with_torch_function():
            if eager and any(_overlap(inputs[i], x) for i in written for j, x in enumerate(inputs) if j != i):
                results = eager(*inputs)
            else:
                results = compiled(*inputs)
                if loses_write:
                    warnings.warn(LOST_WRITE, stacklevel=users_stack_level())
                for i, result in zip(rebuilt, results[count:], strict=True):
                    _store(inputs[i], result)
                results = results[:count]
                for i, was_read in written.items():
                    _announce_write(inputs[i], was_read)
            return take_views(*inputs, results) if take_views else results

    return lambda compiled: lambda *inputs: call(compiled, *inputs)
