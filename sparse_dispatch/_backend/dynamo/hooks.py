"""The hooks through which Dynamo accepts sparse tensors. They do nothing while another backend compiles."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.variables.tensor import TensorVariable

from sparse_dispatch._backend.constructors import CONSTRUCTORS, SPARSIFYING_METHODS, eye, sparsify
from sparse_dispatch._backend.dynamo import graphs, inner_gradients, inputs, ragged, sharded, sizes, variables
from sparse_dispatch._core.layout import NAMES, is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch._embeddings.functional import LOOKUPS, table_and_flag
from sparse_dispatch._patches.manifest import DYNAMO
from sparse_dispatch._patches.patching import Edit, calling, patch, wrapping
from sparse_dispatch._patches.usage import counted
from sparse_dispatch.distributed._lookups import traced_lookup
from sparse_dispatch.lowering.torch_internals import is_traced


def _compilers(compiler: Any) -> Iterator[Any]:
    """From the outermost wrapper to the backend."""
    while compiler is not None:
        yield compiler
        compiler = (
            _under_ddp(compiler)
            or getattr(compiler, "_torchdynamo_orig_backend", None)
            or getattr(compiler, "compiler_fn", None)
        )


def _under_ddp(compiler: Any) -> Any:
    """What compiles the pieces, if `compiler` cuts graphs at the buckets of DistributedDataParallel."""
    return getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None)


def _is_ours(outermost: Any, backend: object) -> bool:
    return any(compiler is backend for compiler in _compilers(outermost))


def _compiles_with(tx: Any, backend: object) -> bool:
    return _is_ours(tx.output.compiler_fn, backend)


def _is_sparse_lookup(node: Any) -> bool:
    if node.op != "call_function" or not any(node.target is stock for stock in LOOKUPS):
        return False
    table, sparse = table_and_flag(LOOKUPS[node.target], node.args, node.kwargs)
    example: Any = getattr(table, "meta", {}).get("example_value")
    is_plain = isinstance(example, torch.Tensor) and is_traced(example)
    return sparse is True and is_plain and example.is_floating_point()


def _can_be_cut(graph: Any) -> bool:
    """Whether its pieces would pass only dense tensors to each other, forward and backward."""
    return not graph.graph.find_nodes(op="call_function", target=sharded.sharded_lookup) and all(
        node.graph is graph.graph
        and node.target in LOOKUPS.values()
        and table_and_flag(node.target, node.args, node.kwargs)[0].op == "placeholder"
        for node in filter(graphs.is_sparse_work, graphs.all_nodes(graph))
    )


def _edits(backend: object) -> Iterator[Edit]:
    def wrap(original: Any, self: Any, value: Any) -> Any:
        if type(value) is types.BuiltinFunctionType and value in CONSTRUCTORS:
            if _compiles_with(self.tx, backend):
                return variables.function_variable(self, CONSTRUCTORS[value])
        elif value is traced_lookup and _compiles_with(self.tx, backend):
            return variables.function_variable(self, sharded.sharded_lookup)
        elif (
            type(value) in (torch.Tensor, torch.nn.Parameter, SparseTensor)
            and _compiles_with(self.tx, backend)
            and (isinstance(value, SparseTensor) or is_sparse(value))
        ):
            return inputs.input_variable(self, value)
        elif inputs.is_view_of_sparse(value) and _compiles_with(self.tx, backend):
            value = value.data.requires_grad_(value.requires_grad)
            vars(self.tx.output).setdefault("sparse_dispatch_aliases", []).append(value)  # Dynamo's is weak
        return ragged.input_variable(original, self, value)

    # Only this backend's graphs hold a SparseTensor, so the next two need not ask who is compiling for that.
    def get_fake_value(original: Any, node: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_sparse_lookup(node) and _compiles_with(tx, backend):
            variables.retarget(node, LOOKUPS[node.target])
        elif node.target is torch.eye and node.kwargs.get("layout") in NAMES and _compiles_with(tx, backend):
            variables.retarget(node, eye)
        elif node.kwargs.get("sparse_grad") and _compiles_with(tx, backend):
            variables.drop_sparse_gradient(node, tx)
        run = functools.partial(original, node, tx, *args, **kwargs)
        if node.target is sharded.sharded_lookup:
            return sharded.run_lookup(node, tx, run)
        return (variables.run_sparse_node if graphs.is_sparse_work(node) else sizes.run_dense_node)(
            node, tx, run
        )

    def construct(original: Any, target_cls: Any, tx: Any, proxy: Any, example_value: Any, *rest: Any) -> Any:
        if isinstance(example_value, SparseTensor):
            return variables.result_variable(tx, proxy, example_value, options=rest[1])
        dense_cls = TensorVariable if target_cls is variables.SparseVariable else target_cls
        return original(dense_cls, tx, proxy, example_value, *rest)

    def compile_graph(original: Any, output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(output.compiler_fn, backend):
            return original(output, graph, *args, **kwargs)
        outermost = output.compiler_fn
        if not _can_be_cut(graph):
            output.compiler_fn = next(filter(None, map(_under_ddp, _compilers(outermost))), outermost)
        try:
            with sizes.compiling(output, graph):
                ragged.before_compiling(output, graph)
                return counted(original(output, graph, *args, **kwargs))
        finally:
            output.compiler_fn = outermost

    def trace_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
        trace = functools.partial(sizes.trace_frame, original, lambda compiler: _is_ours(compiler, backend))
        return ragged.trace_frame(trace, inspect.signature(original), *args, **kwargs)

    def sparsifying(name: str) -> Callable[..., Any]:
        def method(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(self, variables.SparseVariable) or not _compiles_with(tx, backend):
                return None  # Dynamo then carries on as if there were no such handler
            return variables.call_in_graph(tx, sparsify, name, self, *args, **kwargs)

        return method

    yield from wrapping(
        DYNAMO,
        calling,
        wrap=wrap,
        get_fake_value=get_fake_value,
        construct_tensor_variable=construct,
        call_user_compiler=compile_graph,
        trace_frame=trace_frame,
    )
    for name in SPARSIFYING_METHODS:
        if table := getattr(TensorVariable, "tp_methods", None):  # from torch 2.14
            yield table, name, type(table["size"])(sparsifying(name))
        else:
            yield TensorVariable, f"method_{name}", sparsifying(name)


def install(backend: object) -> bool:
    """Whether the hooks fit this version of torch."""
    inner_gradients.install(lambda tx: _compiles_with(tx, backend))
    return patch(DYNAMO, lambda: _edits(backend))
