"""The private torch APIs that tracing a model for export uses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._export.utils import _collect_all_valid_cia_ops, _detect_fake_mode_from_gm, _get_decomp_for_cia
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils import _pytree

_ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
_SLOTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(model, OptimizedModule):
        return model._orig_mod
    return model if isinstance(model, nn.Module) else innermost_fn(model)


def share_slots(module: nn.Module, other: nn.Module) -> None:
    vars(module).update({name: vars(other)[name] for name in _SLOTS})


def children_of(container: Any) -> tuple[list[Any], Any]:
    return _pytree.tree_flatten(container, lambda x: x is not container)


def unspecified(value: Any) -> Any:
    """The entry of `dynamic_shapes` that leaves all of an argument static."""
    return torch.export.dynamic_shapes._tree_map_with_path(lambda *_: None, value)


@contextlib.contextmanager
def _sizes_as_inputs(graph: Graph) -> Iterator[None]:
    """As in Dynamo's graphs, where the passes look for them."""
    inputs, sizes = graph.find_nodes(op="placeholder"), {}
    for x in inputs:
        for dim, size in enumerate(getattr(x.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr not in sizes:
                with graph.inserting_after(inputs[-1]):
                    sizes[size.node.expr] = (node := graph.placeholder("size")), x, dim
                node.meta["val"] = size
    yield
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node, x, dim in sizes.values():
        if node.users:
            with graph.inserting_before(body):
                size = graph.call_function(torch.ops.aten.sym_size.int, (x, dim))
            node.replace_all_uses_with(size, propagate_meta=True)
        graph.erase_node(node)


def rewritten(program: ExportedProgram, passes: Callable[[Graph], None]) -> ExportedProgram:
    """The passes get the operators that they get from Inductor."""
    composites = {operator: _get_decomp_for_cia(operator) for operator in _collect_all_valid_cia_ops()}
    program = program.run_decompositions(select_decomp_table() | composites)
    fake_mode: Any = _detect_fake_mode_from_gm(program.graph_module)

    def rewrite(root: GraphModule) -> PassResult:
        for module in root.modules():
            if isinstance(module, GraphModule):
                # These would keep dead code, and count as readers of what a pass fuses away.
                for node in module.graph.find_nodes(op="call_function", target=_ASSERT_METADATA):
                    module.graph.erase_node(node)
                module.graph.eliminate_dead_code()
                with fake_mode, _sizes_as_inputs(module.graph):
                    passes(module.graph)
                stable_topological_sort(module.graph)
                module.recompile()
        return PassResult(root, True)

    program = program._transform_do_not_use(rewrite)
    # A pass may have relied on a bound, as when it narrows indices.
    ranges = fake_mode.shape_env.var_to_range
    for symbol, allowed in program.range_constraints.items():
        if symbol in ranges and ranges[symbol].upper < allowed.upper:
            program.range_constraints[symbol] = type(allowed)(allowed.lower, ranges[symbol].upper)
    return program
