"""Inductor, set up through its private APIs for graphs with sparse work."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config, custom_graph_pass, ir, select_algorithm
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from sparse_dispatch._backend import masked_attention, ordering, sampling, selecting
from sparse_dispatch._backend.constructors import CONSTRUCTORS, sparsify
from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch._backend.launching.inductor import register_lowerings
from sparse_dispatch._backend.parts import assemble_input, disassemble
from sparse_dispatch._embeddings.functional import LOOKUPS, batched_lookups
from sparse_dispatch._embeddings.token import deposit
from sparse_dispatch._patches.manifest import INDUCTOR
from sparse_dispatch._patches.patching import Edit, patch
from sparse_dispatch.lowering.kernels.cpu import small_product
from sparse_dispatch.lowering.kernels.select import runs_cpp_on
from sparse_dispatch.lowering.passes import run_joint_passes, run_last_joint_passes, run_post_grad_passes
from sparse_dispatch.lowering.passes.workarounds.keep_overwritten import drop_unsaved_copies
from sparse_dispatch.lowering.passes.workarounds.name_sizes import unmark_sizes
from sparse_dispatch.lowering.primitives import edge_program, edge_tiles, look_up, packed_linear, prepare
from sparse_dispatch.lowering.primitives.library import for_generated_code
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
    batched_lookups,
    *sampling.IN_GRAPH,
    *selecting.IN_GRAPH,
    *ordering.IN_GRAPH,
    *masked_attention.IN_GRAPH,
)


@functools.cache
def package_digest() -> str:
    """Covers all sources: a compiled graph cached under an older rule or pass would give wrong numbers."""
    # rglob does not follow the two symlinks of a checkout, and an editable install maps around them.
    return digest_of(Path(__file__).parent.parent, LOWERING, CSRC)


register_lowerings()


class _Passes(CustomGraphPass):
    """The user's own passes, then ours."""

    def __init__(self, users_passes: Any, ours: Callable[..., None], *options: Any) -> None:
        self.ours, self.options = ours, options
        self.users_passes = [p for p in leaves(users_passes) if p is not None]

    def __call__(self, graph: Graph) -> None:
        for users_pass in self.users_passes:
            users_pass(graph)
        self.ours(graph, *self.options)

    def uuid(self) -> Any:
        theirs = [p.uuid() if isinstance(p, CustomGraphPass) else None for p in self.users_passes]
        # Checks send CPU tensors the GPU's way, and their graphs must not serve the CPU's.
        ours = package_digest(), runs_cpp_on(torch.device("cpu")), *self.options
        return None if None in theirs else (*ours, *theirs)


class _Partitioner(CustomPartitionerFn):
    """The user's own, or Inductor's, with our passes around it."""

    def __init__(self, users: Any) -> None:
        self.users = users

    def __call__(self, gm: GraphModule, joint_inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        run_last_joint_passes(gm.graph)
        gm.recompile()
        forward, backward = (self.users or min_cut_rematerialization_partition)(gm, joint_inputs, **kwargs)
        drop_unsaved_copies(forward.graph)
        forward.recompile()
        for part in (forward, backward):
            unmark_sizes(part.graph)
        return forward, backward

    def uuid(self) -> Any:
        theirs = self.users.uuid() if self.users else ""
        return None if theirs is None else (package_digest(), theirs)


# The dispatcher takes longer over the arguments of these than their kernels over a small batch.
_DIRECT_CALLS = {
    edge_program.OPERATOR: "edge_program",
    edge_tiles.OPERATOR: "edge_tiles",
    prepare.OPERATOR: "prepare",
    look_up.OPERATOR: "look_up",
    deposit: "deposit_gradients",
    packed_linear.PACK: "pack_pattern",
    packed_linear.OPERATOR: "packed_linear",
}
_KEEPING = (prepare.OPERATOR, prepare.GROUP_IDS, prepare.LIST_IDS, packed_linear.PACK)
_SMALL_PRODUCTS = {"extern_kernels.mm": "mm", "extern_kernels.addmm": "addmm"}


def _extern_kernels() -> Iterator[Edit]:
    functions = {name: for_generated_code(operator) for operator, name in _DIRECT_CALLS.items()}
    for name, function in (functions | {"mm": small_product.mm, "addmm": small_product.addmm}).items():
        yield select_algorithm.extern_kernels, f"sparse_dispatch_{name}", function


_can_call_directly = patch(INDUCTOR, _extern_kernels)


def is_narrow_product(call: Any) -> bool:
    if call.python_kernel_name not in _SMALL_PRODUCTS or len(call.get_size()) != 2:
        return False
    columns = call.get_size()[1]
    return (
        columns in small_product.COLUMNS
        and list(call.get_stride()) == [columns, 1]
        and all(x.get_dtype() == torch.float32 for x in (call, *call.inputs))
        and all((*bias.get_size(), *bias.get_stride()) == (columns, 1) for bias in call.inputs[:-2])
    )


def _shorten(call: Any) -> None:
    if (device := call.get_device()) and runs_cpp_on(device):
        name = _SMALL_PRODUCTS[call.python_kernel_name] if is_narrow_product(call) else None
        if name := _DIRECT_CALLS.get(call.op_overload, name):
            call.python_kernel_name = f"extern_kernels.sparse_dispatch_{name}"


def _never_reuse_prepared(calls: Sequence[Any]) -> None:
    """Inductor would write later results into their memory, which may be kept between calls."""
    for call in calls:
        sources = [call, *call.inputs] if isinstance(call, ir.MultiOutput) else [call]
        if any(getattr(x, "op_overload", None) in _KEEPING for x in sources):
            V.graph.never_reuse_buffers.add(call.get_name())


def _keep_after_writes(node: Any) -> None:
    """Inductor's fault, on the CPU in torch 2.13: a loop that it reshapes for a fusion forgets that it reads
    a buffer after a scatter into it, and may then run before the scatter.
    """
    recompute = node.recompute_size_and_body

    def recompute_and_remember(*args: Any, **kwargs: Any) -> None:
        recompute(*args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    node.recompute_size_and_body = recompute_and_remember


class _OnCalls(getattr(custom_graph_pass, "CustomSchedulerPass", CustomGraphPass)):  # type: ignore[misc]
    """The user's own pass over the scheduled nodes, then ours."""

    def __init__(self, users: Any) -> None:
        self.users = users

    def __call__(self, nodes: Any) -> Any:
        nodes = self.users(nodes) if self.users else nodes
        for node in nodes:
            if getattr(node, "mutation_renames", None) and hasattr(node, "recompute_size_and_body"):
                _keep_after_writes(node)
        calls = [x.node for x in nodes if x.is_extern()]
        if any(getattr(call.op_overload, "namespace", None) == "sparse_dispatch" for call in calls):
            _never_reuse_prepared(calls)
            if _can_call_directly and not (V.graph.cpp_wrapper or V.graph.fx_wrapper):
                for call in calls:
                    _shorten(call)
        return nodes

    def uuid(self) -> Any:
        theirs = self.users.uuid() if hasattr(self.users, "uuid") else None if self.users else ""
        return None if theirs is None else (package_digest(), theirs)


def _on_joint_graph(graph: Graph, skip_zeros: bool) -> None:
    run_joint_passes(graph, skip_zeros)
    spare_constant_folding(graph)


def spare_constant_folding(graph: Graph) -> None:
    """Folding asks if a constant is contiguous, and fails where that depends on the data."""
    tensors = (x for node in graph.nodes if isinstance(x := node.meta.get("val"), torch.Tensor))
    if any(has_free_unbacked_symbols(x.shape) and not is_surely_contiguous(x) for x in tensors):
        config.joint_graph_constant_folding = False


def skips_zeros(options: Any) -> bool:
    """The one option that is not Inductor's."""
    if not isinstance(value := (options or {}).get("skip_zeros", True), bool):
        raise TypeError(f"compile: the option skip_zeros must be True or False, not {value!r}")
    return value


def configured(mode: str | None, options: Any) -> Any:
    skip_zeros = skips_zeros(options)
    options = {name: value for name, value in (options or {}).items() if name != "skip_zeros"}
    inductor: Any = torch._TorchCompileInductorWrapper(mode, options, None)

    def setting(name: str) -> Any:
        return inductor.config.get(name, getattr(config, name))

    cacheable = {f"{f.__module__}.{f.__name__}": package_digest() for f in _IN_GRAPH_FUNCTIONS}
    inductor.config |= {
        "joint_custom_pre_pass": _Passes(setting("joint_custom_pre_pass"), _on_joint_graph, skip_zeros),
        "joint_graph_constant_folding": setting("joint_graph_constant_folding"),  # so that it is restored
        "custom_partitioner_fn": _Partitioner(setting("custom_partitioner_fn")),
        "post_grad_custom_post_pass": _Passes(setting("post_grad_custom_post_pass"), run_post_grad_passes),
        "_pre_fusion_custom_pass": _OnCalls(setting("_pre_fusion_custom_pass")),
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
    if graph.graph.find_nodes(op="call_function", target=batched_lookups):
        # Dynamo's guards have checked each table, and checking again would take as long as looking it up.
        options = {"size_asserts": False, **(options or {})}
    inductor = configured(mode, options)
    if is_sparse_work and graphs.has_complex_tensors(graph):
        inductor = _adding_by_aten(inductor.config)
    compiled: Compiled = inductor(graph, inputs)
    return compiled


def compile_without_kernels(graph: GraphModule, inputs: Sequence[Any]) -> Compiled:
    """Inductor cannot make CPU code without a C++ compiler either."""
    compiled: Compiled = aot_eager(graph, list(inputs))
    return compiled
