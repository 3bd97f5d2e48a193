"""The private torch APIs that eager code and the passes use."""

import contextlib
import ctypes
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
import torch._prims  # registers torch.ops.prims
from torch import Tensor
from torch._C import _len_torch_dispatch_stack as _active_modes
from torch._functorch import pyfunctorch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad as _forward_ad
from torch.autograd import profiler as _profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree

_guards: Any = torch._C._dynamo.guards
T = TypeVar("T", bound=Tensor)
V = TypeVar("V")
F = TypeVar("F", bound=Callable[..., Any])

leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten
spread_over: Callable[[Any, Any], list[Any] | None] = _pytree._broadcast_to_and_flatten
is_transformed: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
_is_vectorized = torch._C._functorch.is_legacy_batchedtensor  # by `vectorize=True` in torch.autograd
out_of_ended_transform: Callable[[Tensor], Tensor] = torch._C._functorch.unwrap_if_dead
map_instances: Callable[[type, Callable[[Any], Any], Any], Any] = _pytree.tree_map_only
with_torch_function: Callable[[], AbstractContextManager[Any]] = torch._C._EnableTorchFunction
torch_function_is_enabled: Callable[[], bool] = torch._C._is_torch_function_enabled
functorch_is_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
jit_is_tracing: Callable[[], bool] = torch._C._is_tracing
any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
without_torch_function: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass
assert_in_graph: Callable[[Tensor, str], None] = torch._assert_async
current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
CALLS_ATEN = "should_fallback"  # in a node's meta, it keeps Inductor from generating code for the node
current_backward_node: Callable[[], Any] = torch._C._current_autograd_node
check: Callable[..., None] = torch._check
add_to_each: Callable[..., None] = torch._foreach_add_
multiply_each: Callable[[list[Tensor], Any], None] = torch._foreach_mul_
empty_on_cpu: Callable[[Any, Any, torch.dtype], Tensor] = _guards._empty_strided_cpu


class Function(torch.autograd.Function):
    """For positional arguments. Stock `apply` inspects the signature of `forward`, for 20 microseconds."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if functorch_is_active():
            return super().apply(*args)
        alive = [out_of_ended_transform(x) if isinstance(x, Tensor) else x for x in args]
        return super(torch.autograd.Function, cls).apply(*alive)  # type: ignore[misc]

    @classmethod
    def apply_to_plain(cls, *args: Any) -> Any:
        """None of the tensors was ever in a `torch.func` transform, and none is active."""
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


class InheritedVar(Generic[V]):
    """A context variable that also holds in backward, which autograd runs on a thread for each GPU.

    Those threads do not get the caller's context, but they get its state in torch.
    """

    def __init__(self, name: str) -> None:
        self._key, self._own = f"sparse_dispatch.{name}", ContextVar[V | None](name, default=None)

    def get(self) -> V | None:
        value = self._own.get()
        if value is None and current_backward_pass() >= 0 and torch._C._is_key_in_tls(self._key):
            thread, inherited = torch._C._get_obj_in_tls(self._key)
            return None if thread == threading.get_ident() else inherited  # or it is another task's
        return value

    @contextlib.contextmanager
    def set_to(self, value: V) -> Iterator[None]:
        outer, token = self.get(), self._own.set(value)
        self._stash(threading.get_ident(), value)
        try:
            yield
        finally:
            self._own.reset(token)
            # A thread that ends with an object may deadlock.
            if outer is None and hasattr(torch._C, "_remove_obj_from_tls"):
                torch._C._remove_obj_from_tls(self._key)
            else:
                self._stash(None if self._own.get() is None else threading.get_ident(), outer)

    def _stash(self, thread: int | None, value: V | None) -> None:
        entry = thread, value
        references = sys.getrefcount(entry)
        torch._C._stash_obj_in_tls(self._key, entry)
        if sys.getrefcount(entry) == references:  # torch 2.11 takes none, and yet releases one
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(entry))


def guard_for(*tensors: Tensor, any_length: Iterable[int] = ()) -> Callable[..., bool]:
    """One quick check that tensors are like these in all but contents, under the same dispatch modes.

    Those at the positions in `any_length` may also differ in their first size.
    """
    with without_torch_function():
        sizes: list[list[int | None]] = [list(x.shape) for x in tensors]
        strides = [list(x.stride()) for x in tensors]
    for position in any_length:
        sizes[position][0] = None
    guards = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


def make_wrapper(
    cls: type[T], shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None
) -> T:
    # Strides of zero: the storage that a wrapper claims must not overflow for a huge shape.
    strides = strides or [0] * len(shape)
    wrapper: T = Tensor._make_wrapper_subclass(cls, shape, strides, None, None, dtype, torch.strided, device)
    return wrapper


def make_matrix_wrappers(
    cls: type[T], shapes: Iterable[Any], dtype: torch.dtype, device: torch.device
) -> list[T]:
    """With the strides of contiguous matrices."""
    make, strided = Tensor._make_wrapper_subclass, torch.strided
    return [make(cls, shape, (shape[1], 1), None, None, dtype, strided, device) for shape in shapes]


def count_as_written(tensor: Tensor) -> None:
    with without_torch_function():
        torch.autograd.graph.increment_version(tensor)


def compiler_is_tracing() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return int(tensor.untyped_storage()._cdata)


def is_surely_contiguous(tensor: Tensor) -> bool:
    return torch._prims_common.is_contiguous_or_false(tensor)


def is_traced(tensor: Tensor) -> bool:
    """Whether a plain tensor is a compiler's stand-in, with no contents to read."""
    return isinstance(tensor, FakeTensor | FunctionalTensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can branch on a plain tensor's values."""
    return not (is_traced(tensor) or is_transformed(tensor) or tensor.is_meta or _is_vectorized(tensor))


def without_wrappers(tensor: Tensor) -> Tensor:
    """What the transforms hold of it. Under vmap that is all samples."""
    return without_wrappers(torch._C._functorch.get_unwrapped(tensor)) if is_transformed(tensor) else tensor


def vmap_is_active() -> bool:
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return any(x.key() == torch._C._functorch.TransformType.Vmap for x in stack)


def outside_transforms() -> AbstractContextManager[Any]:
    """For work on tensors that no `torch.func` transform has wrapped."""
    return (
        pyfunctorch.temporarily_clear_interpreter_stack()
        if functorch_is_active()
        else contextlib.nullcontext()
    )


@contextlib.contextmanager
def outside_every_mode() -> Iterator[None]:
    """Operators really run here, even while a graph is traced."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction(), outside_transforms():
        yield


def watching_operators(watch: Callable[[str, Any, Callable[[], Any]], Any]) -> AbstractContextManager[Any]:
    """watch(name, arguments, call) runs in place of each ATen operator on the CPU, even inside our own."""
    below_python = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

    class Watching(_python_dispatch.TorchDispatchMode):
        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # or Dynamo would run eagerly

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if any(kind is not Tensor for kind in types):
                return NotImplemented
            if (name := aten_name(func)) is not None:
                return watch(name, (args, kwargs), lambda: func(*args, **kwargs))
            if func.namespace != "sparse_dispatch":
                return func(*args, **kwargs)
            with self:
                return func.redispatch(below_python, *args, **kwargs)

    return Watching()


def is_lazy(tensor: Tensor) -> bool:
    """Whether a real tensor's values are not in its memory, as for some gradients that are all zero."""
    is_wrapped = is_transformed(tensor) or _is_vectorized(tensor)
    return is_wrapped or tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def watched_without_modes() -> bool:
    """What a guard does not tell."""
    return _forward_ad._current_level >= 0 or _profiler._is_profiler_enabled


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """By a hook or the profiler."""
    return bool(
        _profiler._is_profiler_enabled
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def has_plain_storage(tensor: Tensor) -> bool:
    """Whether its values are at its address, unlike those of a DTensor, another wrapper or a meta tensor."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or tensor.is_meta or tensor.is_nested or is_lazy(tensor))


def sparsely_read_leaf(node: Any) -> Tensor | None:
    """The table, if this is the backward node of a stock lookup with `sparse=True`."""
    is_lookup = getattr(node, "_saved_sparse", False)
    return getattr(node.next_functions[0][0], "variable", None) if is_lookup else None


def pass_fills_every_leaf() -> bool:
    """Whether this backward pass is a plain `backward()`, which only adds each leaf's gradient to `.grad`."""
    is_whole = torch.autograd._is_checkpoint_valid()  # that is, no inputs were named
    return is_whole and not (torch.is_grad_enabled() or operators_are_watched())


def store_first_gradients(leaves: Sequence[Tensor], gradients: dict[int, T]) -> dict[int, T]:
    """Sets `.grad` where autograd would do just that, with no sum, hook or cast. Returns the others."""
    others, parameter = {}, torch.nn.Parameter
    for position, gradient in gradients.items():
        p = leaves[position]
        is_first = type(p) is parameter and p.grad is None and p.requires_grad and p.grad_dtype is p.dtype
        if is_first and not (p._backward_hooks or p._post_accumulate_grad_hooks):
            p.grad = gradient
        else:
            others[position] = gradient
    return others


def operators_are_watched() -> bool:
    return _active_modes() > 0 or functorch_is_active() or watched_without_modes() or jit_is_tracing()


def profiled_as(name: str) -> AbstractContextManager[Any]:
    """Names work that is no operator, and costs next to nothing while no profiler runs."""
    is_on = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(name) if is_on else contextlib.nullcontext()


def has_sparse_kernel(name: str) -> bool:
    """Whether ATen has an operator of this name, with a kernel of its own for sparse tensors."""
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [f"aten::{name}.{x}".removesuffix(".default") for x in packet.overloads()] if packet else []
    return any(
        torch._C._dispatch_has_kernel(x) and torch._C._dispatch_has_kernel_for_dispatch_key(x, key)
        for x in overloads
        for key in ("SparseCPU", "SparseCsrCPU")
    )


def ignoring_overrides(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, without its opening check for `__torch_function__`."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    scope = function.__globals__ | checks
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def never_compiled(function: F, below: bool = True) -> F:
    """Dynamo starts no frame here or below. Unlike torch.compiler.disable, this imports and costs nothing."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip if below else frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def saved_result(node: Any) -> Tensor | None:
    """Detached. None if backward has freed it, or if reading it would run a hook, as checkpointing sets."""
    with contextlib.suppress(RuntimeError):
        if node._raw_saved_result.unpack_hook is None:
            return node._saved_result.detach()  # type: ignore[no-any-return]
    return None


def native_coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, coalesced or not."""
    return tensor._indices(), tensor._values()


def new_data_dependent_size(*sources: Tensor) -> Any:
    """For a fake implementation. Unlike the public `new_dynamic_size`, it works outside `fullgraph`.

    It is 0 if one of `sources` is empty: Inductor refuses to index that with anything that might not be.
    """
    if any(surely(x.numel() == 0) for x in sources):
        return 0
    shape_env = torch.library.get_ctx()._shape_env
    size: torch.SymInt = torch._library.fake_impl.allocate_size(shape_env)
    return size


def rename_size(size: Any, old: Any, new: Any) -> None:
    """Wherever the data-dependent symbol `old`, which is part of `size`, is used."""
    if old != new:
        size.node.shape_env._rename_unbacked_to(old, new)


def merged_repeats(graph: torch.fx.Graph) -> torch.fx.Graph:
    """A copy in which equal nodes are one, as the partitioner makes it. Nodes keep their names."""
    from torch._functorch.compile_utils import fx_graph_cse

    return fx_graph_cse(graph)


def sort_topologically(graph: torch.fx.Graph) -> None:
    from torch._inductor.pattern_matcher import stable_topological_sort

    stable_topological_sort(graph)


def uses_cuda_graphs() -> bool:
    """Of the graph that Inductor is compiling."""
    from torch._inductor import config

    return bool(config.triton.cudagraphs)


def surely(condition: Any) -> bool:
    """A condition on sizes, taken as false where it hangs on a size that only the data decides."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def hint_of(size: Any) -> int | None:
    """The size in the call that is being compiled, with no guard. None if only the data decides it."""
    return size if isinstance(size, int) else None if size.node.hint is None else int(size.node.hint)


def has_amx(dtype: torch.dtype) -> bool:
    """Whether the CPU has matrix tiles that multiply it."""
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


def has_paired_products(dtype: torch.dtype) -> bool:
    """Whether the CPU's vectors multiply two of it in each lane."""
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


def forward_ad_is_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def aten_name(func: object) -> str | None:
    """The name of an ATen operator, without its overload."""
    packet = func.overloadpacket if isinstance(func, torch._ops.OpOverload) else func
    if isinstance(packet, torch._ops.OpOverloadPacket) and packet._qualified_op_name.startswith("aten::"):
        return str(packet.__name__)
    return None


def state_dict_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._state_dict_hooks


def load_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return {key: getattr(hook, "hook", hook) for key, hook in module._load_state_dict_pre_hooks.items()}


def remove_load_hook(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    for key in [key for key, hook in load_hooks(module).items() if hook is function]:
        del module._load_state_dict_pre_hooks[key]


def tensor_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return module._parameters, module._buffers


def set_tensor_slots(module: torch.nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    vars(module).update(_parameters=parameters, _buffers=buffers)


def version_of(tensor: Tensor) -> int | None:
    """How often the tensor was changed in place; inference tensors do not count."""
    return None if tensor.is_inference() else int(tensor._version)


def writes_to_an_argument(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def trace_in_place_of(original: Tensor, twin: Tensor) -> None:
    """For `torch.jit.trace`. If the original is a constant of the trace, the twin replaces it there."""
    with without_torch_function():
        value = torch._C._get_value_trace(original)  # type: ignore[attr-defined]
    if value.node().kind() == "prim::Constant":
        value.node().t_("value", twin)
    torch._C._set_value_trace(twin, value)  # type: ignore[attr-defined]


def scripted_slots(root: Any) -> Iterator[tuple[Any, Callable[[Any], Any]]]:
    """The attributes and constant tensors of a TorchScript module, each with a way to replace it."""
    for module in root.modules():
        found = torch._C._jit_debug_module_iterators(module._c)  # type: ignore[attr-defined]
        for name, value in found["named_attributes"]:
            yield value, functools.partial(module._c.setattr, name)
        for name in module._c._method_names():
            for node in module._c._get_method(name).graph.findAllNodes("prim::Constant"):
                if node.hasAttribute("value") and node.kindOf("value") == "t":
                    yield node.t("value"), functools.partial(node.t_, "value")


def backends_of(module: torch.nn.Module) -> Iterator[str | None]:
    """The names of what compiles its calls, among them those of Dynamo's wrappers."""
    for function in (vars(module).get("forward", type(module).forward), module._compiled_call_impl):
        if inspect.isfunction(function) and hasattr(function, "_torchdynamo_orig_callable"):
            compiler = getattr(inspect.getclosurevars(function).nonlocals.get("self"), "callback", None)
            while compiler:
                yield getattr(compiler, "__name__", None)
                inner = getattr(compiler, "_torchdynamo_orig_backend", None)
                compiler = inner or getattr(compiler, "compiler_fn", None)
