"""Keeps sizes that depend on the data in the graph, as `fullgraph=True` does, wherever that is safe.

Note [Trying to capture sizes]
Dynamo breaks the graph at `x[mask]` and `int(ids.max())`. So each frame is first traced with both allowed.
That trace is kept if it reaches the frame's end, compiles, and assumes nothing that eager mode does not.
Otherwise the frame is traced again as Dynamo would, and the functions that it calls get their own tries.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dynamo.exc import RestartAnalysis, SpeculationRestartAnalysis
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from sparse_dispatch._backend.dynamo import graphs
from sparse_dispatch.lowering.torch_internals import leaves

_SETTINGS = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
_GAVE_UP = "sparse_dispatch_gave_up"
_MOST_ITEMS = 16  # `tolist()` would make a symbol of each element


class _GiveUp(RestartAnalysis):
    pass


@dataclass
class _Try:
    shape_env: Any = None
    symbols: set[sympy.Symbol] = field(default_factory=set)  # those at which Dynamo would have broken
    items: int = 0

    def has_mattered(self) -> bool:
        return bool(self.shape_env) and any(map(free_unbacked_symbols, self.shape_env.var_to_range))


_current: ContextVar[_Try | None] = ContextVar("capturing_sizes", default=None)


def trace_frame(
    original: Callable[..., Any], is_ours: Callable[[Any], bool], *args: Any, **kwargs: Any
) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    log = given["speculation_log"]  # which lasts for all traces of one frame
    is_asked_for = given["one_graph"] or all(getattr(torch._dynamo.config, name) for name in _SETTINGS)
    attempt = None if is_asked_for or _GAVE_UP in vars(log) or not is_ours(given["compiler_fn"]) else _Try()
    token = _current.set(attempt)
    try:
        with torch._dynamo.config.patch(_SETTINGS if attempt else {}):
            return original(*args, **kwargs)
    except Exception as error:
        is_unrelated = isinstance(error, RestartAnalysis) and not isinstance(
            error, SpeculationRestartAnalysis
        )
        if not isinstance(error, _GiveUp) and (is_unrelated or not (attempt and attempt.has_mattered())):
            raise
        log.clear()
        vars(log)[_GAVE_UP] = True
        restart = RestartAnalysis(restart_reason="a size that depends on the data cannot stay in the graph")
        vars(restart)["_torch_dynamo_tracer_output"] = getattr(error, "_torch_dynamo_tracer_output", None)
        raise restart from None
    finally:
        _current.reset(token)


def gives_up_at_a_break() -> bool:
    return (attempt := _current.get()) is not None and attempt.has_mattered()


def may_squeeze(node: Node, symbols: set[sympy.Symbol]) -> bool:
    """The graph would keep such a dimension even where its size is 1."""
    if graphs.name_of(node) not in ("squeeze", "squeeze_", "squeeze_copy") or not node.all_input_nodes:
        return False
    shape = node.all_input_nodes[0].meta["example_value"].shape
    dims = [dim for dim in leaves((node.args[1:], node.kwargs)) if isinstance(dim, int)]
    sizes = [shape[dim] for dim in dims] if dims and shape else shape
    return any(free_unbacked_symbols(n) & symbols and not statically_known_true(n != 1) for n in sizes)


def run_dense_node(node: Node, tx: Any, run: Callable[[], Any]) -> Any:
    if (attempt := _current.get()) is None:
        return run()
    attempt.shape_env = shape_env = tx.output.shape_env
    if attempt.symbols and may_squeeze(node, attempt.symbols):
        raise _GiveUp
    earlier = set(shape_env.pending_fresh_unbacked_symbols)
    result = run()
    fresh = set(shape_env.pending_fresh_unbacked_symbols) - earlier
    attempt.symbols |= fresh
    attempt.items += bool(fresh) and isinstance(result, torch.SymInt)
    if attempt.items > _MOST_ITEMS or not all(symbol.is_integer for symbol in fresh):
        raise _GiveUp
    return result


def _are_all_sizes(graph: GraphModule, symbols: set[sympy.Symbol]) -> bool:
    """Other numbers are left to Python, whose arithmetic Inductor does not always match."""
    values = leaves([node.meta.get("example_value") for node in graphs.all_nodes(graph)])
    return symbols <= set(free_unbacked_symbols([x.shape for x in values if isinstance(x, Tensor)]))


def _equates(shape_env: Any, symbols: set[sympy.Symbol]) -> bool:
    """The graph would raise where eager mode broadcasts a size of 1."""
    assertions = [x.expr for found in shape_env.deferred_runtime_asserts.values() for x in found]
    return any(equation.free_symbols & symbols for x in assertions for equation in x.atoms(sympy.Eq))


@contextlib.contextmanager
def compiling(output: Any, graph: GraphModule) -> Iterator[None]:
    attempt = _current.get()
    if attempt is not None:
        attempt.shape_env = output.shape_env
    if attempt is None or not attempt.has_mattered():
        yield
        return
    if (
        output.compile_subgraph_reason.graph_break
        or not _are_all_sizes(graph, attempt.symbols)
        or _equates(output.shape_env, attempt.symbols)
    ):
        raise _GiveUp
    # Once forward has run, it is too late to learn that backward does not compile.
    at_once = {"force_non_lazy_backward_lowering": True} if attempt.symbols else {}
    with torch._functorch.config.patch(at_once):
        yield
