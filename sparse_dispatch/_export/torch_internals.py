"""The private torch APIs that tracing a model for export uses."""

from collections.abc import Callable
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


def rewritten(program: ExportedProgram, passes: Callable[[Graph], None]) -> ExportedProgram:
    """The passes get the operators that they get from Inductor."""
    composites = {operator: _get_decomp_for_cia(operator) for operator in _collect_all_valid_cia_ops()}
    program = program.run_decompositions(select_decomp_table() | composites)
    fake_mode: Any = _detect_fake_mode_from_gm(program.graph_module)

    def rewrite(root: GraphModule) -> PassResult:
        for module in root.modules():
            if isinstance(module, GraphModule):
                with fake_mode:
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
