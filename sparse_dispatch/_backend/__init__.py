"""The "sparse_dispatch" backend of torch.compile.

Dynamo traces each sparse tensor, native or wrapped, as a SparseTensor (`dynamo/`). The graph is then given
plain tensors in place of its sparse inputs and outputs (`boundary`) and tokens for its embedding tables
(`tables`). AOTAutograd traces it through the rules down to the primitives, and Inductor compiles it with our
passes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from sparse_dispatch._backend import (
    aliases,
    boundary,
    inductor,
    masked_attention,
    ordering,
    sampling,
    selecting,
    sharded_tables,
    tables,
)
from sparse_dispatch._backend.dynamo import graphs, hooks
from sparse_dispatch._backend.dynamo.double_backward import refusing_double_backward
from sparse_dispatch._core.activation import first_use
from sparse_dispatch.lowering.kernels.build import has_compiler
from sparse_dispatch.lowering.torch_internals import with_torch_function


def lower(
    graph: GraphModule,
    inputs: Sequence[Any],
    compile_plain: Callable[..., Callable[..., Any]],
    skip_zeros: bool = True,
) -> Callable[..., Any]:
    """compile_plain(graph, inputs) gets a graph whose inputs and outputs are plain tensors."""
    graph = masked_attention.with_fused_attention(graph) if skip_zeros else graph
    if not (graphs.has_sparse_work(graph) or sharded_tables.lookups_in(graph)):
        return compile_plain(graph, inputs)  # it may pass messages
    with with_torch_function():
        graph = graphs.copy_of(graph)  # Dynamo goes on to read its own
        restore_aliases = aliases.keep_aliases(graph)
        inputs, pass_rows = sharded_tables.hoist_lookups(graph, inputs)
        sampling.sample_products(graph)
        ordering.order_products(graph)
        selecting.select_from_products(graph)
        inputs, pass_tokens = tables.add_tokens(graph, inputs)
        inputs, adapt = boundary.flatten(graph, inputs)
        return restore_aliases(pass_rows(pass_tokens(adapt(compile_plain(graph, inputs)))))


class _Backend:
    __name__ = "sparse_dispatch"

    def __call__(
        self, graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
    ) -> Callable[..., Any]:
        def compile_plain(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            if is_sparse_work and graphs.runs_on_cpu(graph) and not has_compiler():
                return inductor.compile_without_kernels(graph, inputs)
            compiled = inductor.compile_with_passes(graph, inputs, mode, options, is_sparse_work)
            return refusing_double_backward(compiled)

        is_sparse_work = graphs.has_sparse_work(graph)
        return lower(graph, inputs, compile_plain, inductor.skips_zeros(options))


backend = _Backend()
first_use()
hooks_fit = hooks.install(backend)
