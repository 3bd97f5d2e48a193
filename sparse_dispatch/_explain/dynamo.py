"""The backend up to the point where Inductor would generate code, apart from the user's own compiled code."""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._inductor import compile_fx
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch

from sparse_dispatch import _backend
from sparse_dispatch._backend import inductor
from sparse_dispatch._backend.dynamo import graphs, sizes
from sparse_dispatch._patches.manifest import EXPLAIN
from sparse_dispatch._patches.patching import calling, patch
from sparse_dispatch.lowering import passes
from sparse_dispatch.lowering.torch_internals import map_instances

without_modes = _python_dispatch._disable_current_modes


class Observer(Protocol):
    def see_inputs(self, graph: GraphModule, inputs: Sequence[Any]) -> None: ...
    def see_lowered(self, graph: GraphModule) -> None: ...
    def see_break(self, message: str, stack: Any) -> None: ...
    def run_graph(self, graph: GraphModule, inputs: list[Any]) -> Any: ...
    def run_operator(self, operator: Any, args: Any, kwargs: Any) -> Any: ...
    def at_boundary(self) -> contextlib.AbstractContextManager[None]: ...


def _after_last_passes(graph: GraphModule, inputs: Sequence[Any], is_inference: bool) -> GraphModule:
    spare = torch.fx.Graph()
    spare.output(spare.graph_copy(graph.graph, {}))
    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    with V.set_fake_mode(fake_mode):
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        if not any(hasattr(node.target, "_inductor_lowering_function") for node in graph.graph.nodes):
            return graph
        passes.run_post_grad_passes(spare)  # only generated code could run such a node
    return GraphModule(graph, spare)


class _Observing:
    __name__ = "sparse_dispatch_explain"
    compiler_fn = _backend.backend  # by which the hooks know it

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def _in_place_of_code(self, graph: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        with without_modes():
            graph = _after_last_passes(graph, inputs, options.get("is_inference", False))

        def run(inputs: list[Any]) -> Any:
            with without_modes():
                return self._observer.run_graph(graph, inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _compile_plain(self, graph: GraphModule, inputs: Sequence[Any]) -> Any:
        self._observer.see_lowered(graph)
        settings = inductor.configured(None, None).config | {"fx_graph_cache": False, "shape_padding": False}
        if any(isinstance(x, Tensor) and x.is_meta for x in inputs):
            settings["joint_graph_constant_folding"] = False  # which would drop all that gives a meta tensor
        return compile_fx.compile_fx(graph, inputs, self._in_place_of_code, settings)

    def __call__(self, graph: GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
        self._observer.see_inputs(graph, inputs)
        lowered = _backend.lower(graph, inputs, self._compile_plain)

        def run(*inputs: Any) -> Any:
            with self._observer.at_boundary():
                return lowered(*inputs)

        return run


def watching(observer: Observer) -> contextlib.AbstractContextManager[Any]:
    class Watching(_python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(kind is not Tensor for kind in types):
                return NotImplemented
            return observer.run_operator(func, args, kwargs or {})

    return Watching()


def uncompiled(f: Any) -> Any:
    if isinstance(f, eval_frame.OptimizedModule):
        return uncompiled(f._orig_mod)
    return f if isinstance(f, nn.Module) else inspect.unwrap(f, stop=lambda g: not _is_compiled(g))


def _is_compiled(f: Any) -> bool:
    return hasattr(f, "_torchdynamo_orig_callable") and not getattr(f, "_torchdynamo_disable", False)


def _with_own_code(f: Any) -> Any:
    """Dynamo keeps what it compiles on the code object, where the user's compiled code is too."""
    if inspect.isfunction(f) and not hasattr(f, "_torchdynamo_orig_callable"):
        twin = types.FunctionType(
            f.__code__.replace(), f.__globals__, f.__name__, f.__defaults__, f.__closure__
        )
        twin.__kwdefaults__ = f.__kwdefaults__
        return twin
    names = getattr(getattr(f, "forward", None), "__globals__", None)
    if names is not None and names is not getattr(sys.modules.get(names.get("__name__")), "__dict__", None):
        return f  # Dynamo cannot inline code that was run by exec()

    def call(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return call


def _codes_in_use() -> dict[int, types.CodeType]:
    codes = [code for reference in convert_frame.input_codes.seen if (code := reference()) is not None]
    frames: Any = torch._C._dynamo.eval_frame
    count = getattr(frames, "_get_total_cache_entry_count", frames._debug_get_cache_entry_list)
    return {id(code): code for code in codes if count(code)}


@contextlib.contextmanager
def compiled(
    f: Callable[..., Any], modules: Sequence[nn.Module], observer: Observer, fullgraph: bool
) -> Iterator[Callable[..., Any]]:
    """`f` as the backend compiles it. Dynamo keeps nothing of it: no code, and no memory of its sizes."""

    def see_break(log_break: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        error = next((x for x in (*args, *kwargs.values()) if isinstance(x, Exception)), None)
        stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        if not sizes.gives_up_at_a_break():  # the next trace tells where it breaks
            observer.see_break(str(getattr(error, "msg", None) or kwargs.get("reason", error)), stack)
        log_break(self, *args, **kwargs)

    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    in_use = _codes_in_use()
    with contextlib.ExitStack() as stack:
        for module in modules:
            if module._compiled_call_impl is not None:
                stack.enter_context(mock.patch.object(module, "_compiled_call_impl", None))
        if patch(EXPLAIN):
            seeing = calling(InstructionTranslatorBase.log_graph_break, see_break)
            stack.enter_context(mock.patch.object(InstructionTranslatorBase, "log_graph_break", seeing))
            stack.enter_context(mock.patch.object(pgo, "_CODE_STATE", None))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False, donated_buffer=False))
        stack.enter_context(shape_config.patch(meta_nonzero_assume_all_nonzero=True))  # type: ignore[attr-defined]
        try:
            yield torch.compile(
                _with_own_code(f), backend=_Observing(observer), fullgraph=fullgraph, **options
            )
        finally:
            for key, code in _codes_in_use().items():
                if key not in in_use:
                    torch._C._dynamo.eval_frame.reset_code(code)


def run_on_meta(operator: Any, args: Any, kwargs: Any, size: int) -> Any:
    """For an operator with a result whose size depends on the data. That is taken to be `size`."""
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        args, kwargs = map_instances(
            Tensor, lambda x: mode.from_tensor(x, static_shapes=True), (args, kwargs)
        )
        result = operator(*args, **kwargs)

    def length(n: Any) -> int:
        return (
            n if isinstance(n, int) else int(n.node.expr.subs(dict.fromkeys(n.node.expr.free_symbols, size)))
        )

    return map_instances(
        Tensor, lambda x: torch.empty([*map(length, x.shape)], dtype=x.dtype, device="meta"), result
    )


def without_hooks(step: Any) -> Any:
    """An optimizer's `step`, without what tells hooks and the profiler of it."""
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def ranks_of(args: Sequence[Any]) -> int:
    """A collective has its group as an object, or by name as its last argument."""
    dist: Any = torch.distributed
    for x in args:
        if isinstance(x, torch.ScriptObject) and "ProcessGroup" in str(x._type()):
            return int(dist.ProcessGroup.unbox(x).size())
    group = args[-1]
    return int(
        (dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group).size()
    )


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def schema_arguments(operator: Any, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """Each parameter of the operator, with its value."""
    parameters = [p for p in operator._schema.arguments if p.name != "prepared"]  # which `group_ids` counts
    rest = [kwargs.get(p.name, p.default_value) for p in parameters[len(args) :]]
    return list(zip(parameters, [*args, *rest], strict=True))


def fallback_traces(graph: GraphModule) -> dict[Any, str | None]:
    nodes = graphs.all_nodes(graph)
    return {found: n.meta.get("stack_trace") for n in nodes for found in n.meta.get("sparse_fallbacks", ())}
