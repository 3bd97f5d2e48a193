"""From a torch function or an ATen operator to its rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch._core import fallback
from sparse_dispatch._core.autograd import tracks_gradient
from sparse_dispatch._core.inplace import become, overwrite, write_out
from sparse_dispatch._core.jit_tracing import trace_natively
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.registry import ALIASING, COLLECTIVES, RULES, RULES_BELOW_AUTOGRAD, SHORTCUTS
from sparse_dispatch._core.results import run_rule
from sparse_dispatch._core.table_gradient import detached_if_pending
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import (
    aten_name,
    jit_is_tracing,
    leaves,
    never_compiled,
    with_torch_function,
    without_torch_function,
)

# These read or set what the wrapper itself holds: its shape, dtype, device and place in autograd.
_METADATA = frozenset(
    """
    __dir__ __hash__ __len__ _has_compatible_shallow_copy_type _is_view backward data_ptr dim
    element_size get_device grad has_names is_complex is_conj is_contiguous is_floating_point is_inference
    is_neg is_same_size is_signed numel register_hook register_post_accumulate_grad_hook requires_grad_
    retain_grad size storage_offset stride untyped_storage
    """.split()  # noqa: SIM905
)

_IN_PLACE_OPERATORS = {
    **{f"__i{name}__": f"{name}_" for name in ("add", "sub", "mul", "div", "pow")},
    **{f"__i{name}__": f"bitwise_{name}_" for name in ("and", "or", "xor")},
    "__imod__": "remainder_",
    "__ifloordiv__": "floor_divide_",
}
# Their rules need a native tensor itself.
_ACTING_ON_SELF = ("add_", "sub_", "subtract_", "copy_", "data.__set__", "backward", "__setitem__")
_OTHER_MUTATORS = ("__setitem__", "__ilshift__", "__irshift__")
_COPYING = ("detach", "data.__get__", "clone", "cpu", "to", "float", "double", "half", "bfloat16")
_CHANGING_SHAPE = ("t_", "transpose_", "swapdims_", "swapaxes_", "squeeze_", "unsqueeze_")

_ATEN_NAMES = {
    "to_dense": "aten.to_dense",
    **{name: f"{name.rpartition('_')[2]}.__get__" for name in ("numpy_T", "matrix_H", "mT", "mH")},
}

# torch takes these in place of its own.
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "axis0": "dim0", "axis1": "dim1"}

_DETACH = torch.ops.aten.detach.default

Handler = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


def _name_of(func: Callable[..., Any]) -> str:
    if name := aten_name(func):
        return _ATEN_NAMES.get(name, name)
    if func is Tensor.where:  # its arguments are in another order than those of torch.where
        return "Tensor.where"
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        return f"{getattr(descriptor, '__name__', None) or descriptor.fget.__name__}.{name}"
    module = getattr(func, "__module__", None) or "torch"
    if module == "torch.nn.init":
        return f"nn.init.{name}"
    if module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
        return f"{module}.{name}"
    return _IN_PLACE_OPERATORS.get(name, name)


def _on_wrapper(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with without_torch_function():
        return func(*args, **kwargs)


def _fall_back(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`func` on other tensors, provided that it changes none of ours."""
    if name.startswith("torch._ops.c10d."):  # it would write its result into the dense copy
        raise NotImplementedError(
            f"{name.split('.')[3]}: this collective cannot take a SparseTensor on torch {torch.__version__}; "
            "use those of sparse_dispatch.distributed"
        )
    mutates = (name.endswith("_") and not name.endswith("__")) or name in _OTHER_MUTATORS
    targets = [kwargs.get("out"), args[0] if args and (mutates or kwargs.get("inplace")) else None]
    if not args and mutates:  # as the functions of nn.init call us
        targets.append(kwargs.get("tensor"))
    if any(isinstance(target, SparseTensor) for target in leaves(targets)):
        raise NotImplementedError(f"{name}: there is no rule for changing a sparse tensor in place this way")
    if "sparse" in name:
        return fallback.on_stock_sparse(name, func, args, kwargs)
    return fallback.on_anything(name, func, args, kwargs, any(x is not None for x in targets))


def _wrapped(x: Any) -> Any:
    if isinstance(x, Tensor):
        return wrap_tensor(x)
    return type(x)(map(_wrapped, x)) if type(x) in (list, tuple) else x


def _for_each(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """torch._foreach_x, as x on each member of its lists."""
    name = name.removeprefix("_foreach_")
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    columns = [x if isinstance(x, list | tuple) else [x] * len(args[0]) for x in args]
    results = [function(*row, **kwargs) for row in zip(*columns, strict=True)]
    return args[0] if name.endswith("_") else results


def _is_of_checkpoint(a: Tensor) -> bool:
    if not isinstance(a, SparseTensor) or a._may_load_into_dense:
        return False
    return a._is_saved_natively or isinstance(a, torch.nn.Parameter)


def by_rule(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = list(map(_wrapped, args))
    if name in _ACTING_ON_SELF:
        operands[0] = args[0]
    options = {_NUMPY_KEYWORDS.get(key, key): _wrapped(value) for key, value in kwargs.items()}
    rule, target = RULES.get(name), kwargs.get("out")
    if name != "eye":  # whose only sparse argument it is
        options.pop("out", None)
    in_place = options.pop("inplace", False)
    if name.endswith("_") and not name.endswith("__"):
        # An in-place form may have a rule of its own, for the arguments that it is quicker on.
        if rule and (result := run_rule(rule, operands, options, False)) is not NotImplemented:
            return result
        rule, in_place = RULES.get(name[:-1]), True
    if in_place:
        target = args[0] if args else None
        operands[:1] = map(_wrapped, args[:1])
        if (
            rule
            and target is not None
            and any(isinstance(x, Tensor) and tracks_gradient(x) for x in operands)
        ):
            operands[0] = operands[0].clone()  # backward may need what is about to be overwritten
    result = run_rule(rule, operands, options, target is None) if rule else NotImplemented
    if result is NotImplemented:
        return _fall_back(name, func, args, kwargs)
    if target is None:
        if name in _COPYING and isinstance(result, SparseTensor) and _is_of_checkpoint(args[0]):
            result._is_saved_natively = True
        if name in ALIASING and operands and isinstance(operands[0], SparseTensor):
            return ALIASING[name](result, operands[0])
        return result
    if name in _CHANGING_SHAPE:
        return become(name, target, result)
    if "out" not in kwargs:
        return overwrite(name, target, result)
    if isinstance(result, Tensor):
        return write_out(name, target, result)
    return type(result)([write_out(name, *pair) for pair in zip(target, result, strict=True)])


def _by_shortcut(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # Clipping in torch 2.16 spells out the default dtype.
    result = None if kwargs and kwargs != {"dtype": None} else SHORTCUTS[name](*args)
    return by_rule(name, func, args, kwargs) if result is None else result


def _collective(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func.__name__ == "scatter":  # which is how a DTensor is made
        raise NotImplementedError(
            "torch.distributed.scatter does not take a sparse tensor, so one cannot be split into a DTensor; "
            "leave it whole on every rank, as fully_shard does, or use distributed.ShardedMatrix"
        )
    if func.__name__ not in COLLECTIVES:
        raise NotImplementedError(
            f"torch.distributed.{func.__name__} does not take a sparse tensor; use all_reduce, all_gather or "
            "broadcast"
        )
    return COLLECTIVES[func.__name__](*args, **kwargs)


@functools.lru_cache(maxsize=4096)
def _handler(func: Callable[..., Any]) -> Handler:
    if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
        return _collective
    name = _name_of(func)
    if name not in RULES and (name in _METADATA or name.endswith(("__get__", "__set__", "__delete__"))):
        return _on_wrapper
    if name in SHORTCUTS:
        return functools.partial(_by_shortcut, name)
    return functools.partial(_for_each if name.startswith("_foreach_") else by_rule, name)


@never_compiled
def _torch_function(
    cls: type, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    """Rules run above autograd, whose own formulas would give dense gradients."""
    if jit_is_tracing() and _handler(func) is not _on_wrapper:
        return trace_natively(_name_of(func), func, args, kwargs or {})
    return _handler(func)(func, args, kwargs or {})


@never_compiled
def _torch_dispatch(
    cls: type, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
) -> Any:
    """For what C++ calls, such as the autograd engine when it adds gradients."""
    if func is _DETACH and (alias := detached_if_pending(args[0])) is not None:
        return alias
    name, kwargs = _name_of(func), kwargs or {}
    with torch.no_grad(), with_torch_function():
        if rule := RULES_BELOW_AUTOGRAD.get(name):
            return run_rule(rule, args, kwargs)
        return by_rule(name, func, args, kwargs)


@never_compiled
def _by_rule(a: SparseTensor, name: str, *args: Any, **kwargs: Any) -> Any:
    """For a function that does not call `__torch_function__`."""
    return by_rule(name, None, (a, *args), kwargs)  # type: ignore[arg-type]


SparseTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
SparseTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
SparseTensor._by_rule = _by_rule
