"""A sparse tensor from outside the graph: its fake, its sizes and its guard."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, TensorProperty, TensorPropertySource
from torch._dynamo.variables.builder import GraphArg, VariableBuilder
from torch._guards import TracingContext
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic

from sparse_dispatch._backend.dynamo.variables import SparseVariable, result_variable
from sparse_dispatch._backend.parts import assemble_input
from sparse_dispatch._backend.signature import Signature, is_coalesced
from sparse_dispatch._core.layout import COO, is_sparse
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.kernels.select import runs_triton


@dataclass
class SparseInput:
    """A graph's sparse input: what the graph assumes of it."""

    signature: Signature
    shape: list[Any]
    nnz: Any
    coalesced: bool
    asked_if_coalesced: bool = False

    @property
    def sparse_shape(self) -> list[Any]:
        return self.shape[: self.signature.sparse_dims]

    @property
    def has_dynamic_shape(self) -> bool:
        return not all(isinstance(size, int) for size in self.sparse_shape)

    @property
    def relies_on_coalesced(self) -> bool:
        return self.asked_if_coalesced and self.coalesced

    def ask_if_coalesced(self) -> bool:
        self.asked_if_coalesced = True
        return self.coalesced

    def accepts(self, x: object) -> bool:
        return (
            self.signature.describes(x) and (not self.asked_if_coalesced or is_coalesced(x) == self.coalesced)  # type: ignore[arg-type]
        )

    def make_parts(self) -> list[Tensor]:
        """Fake values and indices, in the fake mode of the current stage."""
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            return self.signature.empty_parts(self.shape, self.nnz)


def _size(tx: Any, source: Any, size: int, dynamism: DimDynamic | None) -> Any:
    """A graph input for a size that may change, as tensors get: 0 and 1 are constants."""
    if size < 2:
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
        return size
    variable: Any = VariableBuilder(tx, source).wrap_symint(size, dynamism)
    if variable.is_python_constant():
        return size
    torch._check(variable.sym_num >= 2)
    return variable.sym_num


def any_count(builder: Any, count: int) -> Any:
    """A graph input that is never specialised on, not even on 0 and 1."""
    context = TracingContext.get()
    before, context.force_unspec_int_unbacked_size_like = context.force_unspec_int_unbacked_size_like, True
    try:
        return builder.wrap_symint(count)
    finally:
        context.force_unspec_int_unbacked_size_like = before


def _nnz(tx: Any, source: Any, value: Tensor, method: str) -> Any:
    """Never specialised on. Under dynamic=True not even on 0 and 1, so that code cannot branch on it."""
    nnz, source = getattr(value, method)(), CallFunctionNoArgsSource(AttrSource(source, method))
    if torch._dynamo.config.assume_static_by_default:
        return _size(tx, source, nnz, DimDynamic.DYNAMIC)
    return any_count(VariableBuilder(tx, source), nnz).sym_num


def _add_guard(described: SparseInput, builder: Any, guard: Any) -> None:
    explanation = [f"{guard.name} is a sparse tensor with {described.signature}"]
    builder.get_guard_manager(guard).add_lambda_guard(described.accepts, explanation, guard.user_stack)


def input_variable(builder: Any, value: Tensor) -> SparseVariable:
    tx, source = builder.tx, builder.source
    marked = getattr(value, "_dynamo_dynamic_indices", ())
    shape = [
        _size(
            tx,
            TensorPropertySource(source, TensorProperty.SIZE, i),
            n,
            DimDynamic.DYNAMIC if i in marked else None,
        )
        for i, n in enumerate(value.shape)
    ]
    signature = Signature.of(value)
    assert signature is not None  # the hook lets only sparse tensors in
    described = SparseInput(signature, shape, _nnz(tx, source, value, signature.counter), is_coalesced(value))
    if isinstance(value, SparseTensor) and signature.layout == COO and runs_triton(signature.device):
        described.ask_if_coalesced()  # it saves a sort, and only for a native tensor would the guard wait
    builder.install_guards(GuardBuilder.TYPE_MATCH, functools.partial(_add_guard, described))

    values, *indices = described.make_parts()
    with tx.fake_mode, torch.enable_grad():
        example = assemble_input(
            *signature.form, described.sparse_shape, indices, described.ask_if_coalesced, values
        )
        # Dynamo keeps the size inputs that this tensor's shape mentions.
        all_sizes: Any = values.new_empty((0, described.nnz, *shape))
    example._contents.has_fixed_pattern = signature.requires_grad or not isinstance(value, SparseTensor)
    name = re.sub(r"\W+", "_", builder.name)
    proxy = tx.output.root_tracer.create_graph_input(name, type(value), example, source=source)
    proxy.node.meta["grapharg"] = GraphArg(source, value, False, all_sizes)
    proxy.node.meta["tensor_dict"] = {}  # where Dynamo marks it, if it later finds it in a module
    proxy.node.meta["sparse_input"] = described
    proxy.node.meta["sparse_native"] = not isinstance(value, SparseTensor)
    variable = result_variable(tx, proxy, example, {"source": source})
    variable.class_type, variable.has_grad_fn = type(value), value.grad_fn is not None
    tx.output.side_effects.track_object_existing(value, variable)
    tx.output.input_source_to_var[source] = variable
    return variable


def is_view_of_sparse(x: Any) -> bool:
    """As the values of a native tensor are. Dynamo would ask that for its strides."""
    return type(x) is Tensor and x._base is not None and is_sparse(x._base)


def sparse_input(placeholder: Node) -> SparseInput:
    described: SparseInput = placeholder.meta["sparse_input"]
    return described
