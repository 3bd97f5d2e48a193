"""How a sparse tensor looks to Dynamo."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.utils import proxy_args_kwargs, set_example_value
from torch._dynamo.variables import ConstantVariable, GetAttrVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.tensor import TensorVariable
from torch.fx import Node

from sparse_dispatch._backend.constructors import sparse_coo_tensor, sparsify
from sparse_dispatch._backend.dynamo.graphs import example_of, is_dense, is_native, name_of, sparse_example
from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.fallback import Fallback, announce, collect_traced_fallbacks
from sparse_dispatch._core.layout import COO, CSR
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import leaves, with_torch_function


def _plain_parts(x: Tensor) -> tuple[Tensor, ...]:
    return (x._stored, *x._pattern.index_parts) if isinstance(x, SparseTensor) else (x,)


def _is_copy_in_stock(node: Node, result: Any, operands: list[SparseTensor]) -> bool:
    """Whether our rule shares values where eager mode on native tensors would not let a write through."""
    if not (isinstance(result, SparseTensor) and is_native(node)):
        return False
    contents, layout = result._contents, result._pattern.layout
    if node.target is sparse_coo_tensor:  # mul_ and add_ give such a tensor new values
        return True
    source = next((a for a in operands if a._contents.root is contents.root), None)
    if source is None or any(a._contents is contents for a in operands):
        return False
    # COO has no views, and of the transpositions of the others only that of rows and columns is one.
    is_transposition = name_of(node) in ("transpose", "swapdims", "swapaxes")
    return layout == COO or (is_transposition and layout == source._pattern.layout)


def run_sparse_node(node: Node, tx: Any, run: Callable[[], Any]) -> Any:
    pending = tx.output.shape_env.pending_fresh_unbacked_symbols
    earlier = list(pending)
    operands = [a for a in map(sparse_example, node.all_input_nodes) if a is not None]
    writes = {a._contents.root: a._contents.root.writes for a in operands}
    with with_torch_function(), collect_traced_fallbacks() as node.meta["sparse_fallbacks"]:
        result = run()
        if _is_copy_in_stock(node, result, operands):
            result, node.meta["sparse_copy"] = result.clone(), True
    node.meta["sparse_writes"] = [root for root, count in writes.items() if root.writes != count]
    # Dynamo insists that each data-dependent size that a call makes can be read off its result.
    tensors = [t for x in leaves(result) if isinstance(x, Tensor) for t in _plain_parts(x)]
    sizes: list[Any] = [size for t in tensors for size in t.shape]
    visible = {size.node._expr for size in sizes if isinstance(size, torch.SymInt)}
    pending = tx.output.shape_env.pending_fresh_unbacked_symbols
    pending[:] = [symbol for symbol in pending if symbol in visible or symbol in earlier]
    return result


def retarget(node: Node, target: Callable[..., Any]) -> None:
    """The graph keeps its nodes in a table by target."""
    table = node.graph._find_nodes_lookup_table
    table.remove(node)
    node.target = target
    table.insert(node)


def drop_sparse_gradient(node: Node, tx: Any) -> None:
    """Of `gather(sparse_grad=True)`, which Inductor cannot lower. Only that of a leaf is ever seen."""
    source = node.all_input_nodes[0]
    if name_of(node) != "gather" or not is_dense(source):
        return
    if source.op == "placeholder" and (x := example_of(source)).is_leaf and tracks_gradient(x):
        if not tx.one_graph:
            unimplemented(
                gb_type="Sparse gradient of gather",
                context="gather",
                explanation="Only eager mode gives a leaf the sparse gradient of gather.",
                hints=["Look rows up with F.embedding(sparse=True)."],
            )
        announce(Fallback("gather", "a dense gradient"))
    node.update_kwarg("sparse_grad", False)


def call_in_graph(tx: Any, function: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    arguments, keywords = proxy_args_kwargs(args, kwargs)
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", function, (name, *arguments), keywords))


def function_variable(builder: Any, function: Callable[..., Any]) -> Any:
    builder.install_guards(GuardBuilder.ID_MATCH)
    return TorchInGraphFunctionVariable(function, source=builder.source)


class SparseVariable(TensorVariable):
    """Calls on it go into the graph as they are; the rules run when the graph is traced."""

    @property
    def _example(self) -> SparseTensor:
        example: SparseTensor = self.proxy.node.meta["example_value"]
        return example

    def method_attr_layout(self, tx: Any) -> Any:
        return ConstantVariable.create(self._example._pattern.layout)

    def method_attr_is_sparse(self, tx: Any) -> Any:
        return ConstantVariable.create(self._example._pattern.layout == COO)

    def method_attr_is_sparse_csr(self, tx: Any) -> Any:
        return ConstantVariable.create(self._example._pattern.layout == CSR)

    def _own_attribute(self, tx: Any, name: str) -> Any:
        if name in ("_leaving_graph_as", "_by_rule"):
            return GetAttrVariable(self, name)
        # Dynamo would compute these from the input again, with stock operators.
        if name == "data":
            return self.call_method(tx, "detach", [], {})
        if name in ("T", "mT", "H", "mH"):
            return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", getattr, (self.proxy, name), {}))
        return None

    def var_getattr(self, tx: Any, name: str) -> Any:
        return self._own_attribute(tx, name) or super().var_getattr(tx, name)

    def tp_getattro_impl(self, tx: Any, name: str) -> Any:
        """What torch 2.14 calls `var_getattr`."""
        return self._own_attribute(tx, name) or super().tp_getattro_impl(tx, name)  # type: ignore[misc]

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "_nnz":
            return self.call_method(tx, "_values", [], {}).call_method(
                tx, "size", [ConstantVariable.create(len(self._example._pattern.batch_shape))], {}
            )
        if name in ("is_coalesced", "sparse_dim", "dense_dim"):
            with with_torch_function():
                return ConstantVariable.create(getattr(self._example, name)())
        is_plain_coo = self._example._pattern.layout == COO and not self._example.requires_grad
        if name == "to_sparse_csr" and is_plain_coo and is_native(self.proxy.node):
            return call_in_graph(
                tx, sparsify, name, self, *args, **kwargs
            )  # shares the values, as stock does
        if name in ("register_hook", "retain_grad", "requires_grad_", "backward"):
            # See Note [Gradients of values].
            unimplemented(
                gb_type="Autograd method on a sparse tensor",
                context=name,
                explanation=f"sparse_dispatch cannot trace {name}() on a sparse tensor.",
                hints=["Call it outside the compiled function."],
            )
        return super().call_method(tx, name, args, kwargs)


def result_variable(tx: Any, proxy: Any, example: SparseTensor, options: dict[str, Any]) -> SparseVariable:
    set_example_value(proxy.node, example)
    if proxy.node.op != "placeholder":
        tx.output.current_tracer.track_produced_symints(example, proxy)
    properties = TensorVariable.specialize(example)
    properties["class_type"] = Tensor if is_native(proxy.node) else SparseTensor
    return SparseVariable(proxy, **{**options, **properties})
