"""Inductor, set up through its private APIs for graphs with sparse work."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config, lowering
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from sparse_dispatch._backend import ordering, sampling
from sparse_dispatch._backend.constructors import CONSTRUCTORS, sparsify
from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.parts import assemble_input, disassemble
from sparse_dispatch._embeddings.functional import LOOKUPS
from sparse_dispatch.lowering.passes import run_joint_passes, run_last_joint_passes, run_post_grad_passes
from sparse_dispatch.lowering.passes.workarounds.name_sizes import unmark_sizes
from sparse_dispatch.lowering.primitives import prepare
from sparse_dispatch.lowering.sources import CSRC, LOWERING, digest_of
from sparse_dispatch.lowering.torch_internals import is_surely_contiguous, leaves

Compiled = Callable[..., Any]

_ADDITIONS = (torch.ops.aten.add.Tensor, torch.ops.aten.add.Scalar)
_IN_GRAPH_FUNCTIONS = (
    assemble_input,
    disassemble,
    sparsify,
    *CONSTRUCTORS.values(),
    *LOOKUPS.values(),
    *sampling.IN_GRAPH,
    *ordering.IN_GRAPH,
)


@functools.cache
def package_digest() -> str:
    """Covers all sources: a compiled graph cached under an older rule or pass would give wrong numbers."""
    # rglob does not follow the two symlinks of a checkout, and an editable install maps around them.
    return digest_of(Path(__file__).parent.parent, LOWERING, CSRC)


@lowering.register_lowering(prepare.OPERATOR, type_promotion_kind=None)
def _never_reused(*arguments: Any) -> Any:
    """Inductor would write later results into this one's memory, which may be kept between calls."""
    result = lowering.fallback_handler(prepare.OPERATOR, add_to_fallback_set=False)(*arguments)
    V.graph.never_reuse_buffers.add(result.get_name())
    return result


class _Passes(CustomGraphPass):
    """The user's own passes, then ours."""

    def __init__(self, users_passes: Any, ours: Callable[[Graph], None]) -> None:
        self.ours = ours
        self.users_passes = [p for p in leaves(users_passes) if p is not None]

    def __call__(self, graph: Graph) -> None:
        for users_pass in self.users_passes:
            users_pass(graph)
        self.ours(graph)

    def uuid(self) -> Any:
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.users_passes]
        return None if None in theirs else (package_digest(), *theirs)


class _Partitioner(CustomPartitionerFn):
    """The user's own, or Inductor's, with our passes around it."""

    def __init__(self, users: Any) -> None:
        self.users = users

    def __call__(self, gm: GraphModule, joint_inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        run_last_joint_passes(gm.graph)
        gm.recompile()
        forward, backward = (self.users or min_cut_rematerialization_partition)(gm, joint_inputs, **kwargs)
        for part in (forward, backward):
            unmark_sizes(part.graph)
        return forward, backward

    def uuid(self) -> Any:
        theirs = self.users.uuid() if self.users else ""
        return None if theirs is None else (package_digest(), theirs)


def _on_joint_graph(graph: Graph) -> None:
    run_joint_passes(graph)
    # Folding asks if a constant is contiguous, and fails where that depends on the data.
    tensors = (x for node in graph.nodes if isinstance(x := node.meta.get("val"), torch.Tensor))
    if any(has_free_unbacked_symbols(x.shape) and not is_surely_contiguous(x) for x in tensors):
        config.joint_graph_constant_folding = False


def configured(mode: str | None, options: Any) -> Any:
    inductor: Any = torch._TorchCompileInductorWrapper(mode, options, None)

    def setting(name: str) -> Any:
        return inductor.config.get(name, getattr(config, name))

    cacheable = {f"{f.__module__}.{f.__name__}": package_digest() for f in _IN_GRAPH_FUNCTIONS}
    inductor.config |= {
        "joint_custom_pre_pass": _Passes(setting("joint_custom_pre_pass"), _on_joint_graph),
        "joint_graph_constant_folding": setting("joint_graph_constant_folding"),  # so that it is restored
        "custom_partitioner_fn": _Partitioner(setting("custom_partitioner_fn")),
        "post_grad_custom_post_pass": _Passes(setting("post_grad_custom_post_pass"), run_post_grad_passes),
        "unsafe_marked_cacheable_functions": setting("unsafe_marked_cacheable_functions") | cacheable,
    }
    return inductor


def _adding_by_aten(settings: dict[str, Any]) -> Callable[..., Any]:
    """Inductor adds complex tensors through real views, which fails if they are empty or expanded."""
    with config.patch(settings):
        table = {op: rule for op, rule in select_decomp_table().items() if op not in _ADDITIONS}
    return functools.partial(compile_fx, config_patches=settings, decompositions=table)


def compile_with_passes(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None, options: Any, is_sparse_work: bool
) -> Compiled:
    inductor = configured(mode, options)
    if is_sparse_work and graphs.has_complex_tensors(graph):
        inductor = _adding_by_aten(inductor.config)
    compiled: Compiled = inductor(graph, inputs)
    return compiled


def compile_without_kernels(graph: GraphModule, inputs: Sequence[Any]) -> Compiled:
    """Inductor cannot make CPU code without a C++ compiler either."""
    compiled: Compiled = aot_eager(graph, list(inputs))
    return compiled
