"""Writes what is done to fake tensors into the current path."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparse_dispatch._export.native.expressions import (
    Unrecordable,
    dtype_code,
    expression,
    numbers,
    real,
    string,
)
from sparse_dispatch._export.native.path import current, layout
from sparse_dispatch._export.native.torch_internals import (
    TorchDispatchMode,
    arguments_in_order,
    operator_name,
    writes,
)
from sparse_dispatch.lowering.torch_internals import leaves, surely, with_torch_function

aten = torch.ops.aten
_EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_FILLED = {aten.zeros: 0, aten.zeros_like: 0, aten.new_zeros: 0, aten.new_ones: 1}
_COPIES = (aten.clone, aten._to_copy)
_SLICES = (aten.slice, aten.select, aten.split_with_sizes)
_ELEMENTS = {torch.bool: "bool", torch.uint8: "uint8_t", torch.int32: "int32_t", torch.int64: "int64_t"}
_ENUMS = {torch.strided: 0, torch.contiguous_format: 0, torch.preserve_format: 1}


def item(x: Tensor) -> Any:
    if x.dtype not in _ELEMENTS:
        raise Unrecordable(f"it reads a {x.dtype} tensor into Python")
    path = current.get()
    number = path.number(f"*reinterpret_cast<const {_ELEMENTS[x.dtype]}*>{path.address(x)}")
    return number != 0 if x.dtype == torch.bool else number


def _new_tensor(like: Tensor, data: Any, **options: Any) -> Tensor:
    if isinstance(data, list | tuple):
        return torch.stack([_new_tensor(like, x, **options) for x in data])
    return like.new_full((), data, **options)


def _indexed(x: Tensor, index: Any) -> Tensor:
    while isinstance(index, tuple) and index and isinstance(index[0], torch.SymInt):
        x, index = x.select(0, index[0]), index[1:]
    return x.select(0, index) if isinstance(index, torch.SymInt) else x[index]


# These would read a fake tensor's memory, or need its sizes.
_METHODS: dict[Any, Any] = {
    Tensor.data_ptr: lambda x: current.get().number(current.get().address(x), least=0),
    Tensor.item: item,
    Tensor.__getitem__: _indexed,
    Tensor.__bool__: lambda x: bool(item(x) if x.dtype == torch.bool else item(x) != 0),
    Tensor.tolist: lambda x: [item(y) for y in x.unbind()],
    Tensor.nbytes.__get__: lambda x: x.numel() * x.itemsize,  # type: ignore[attr-defined]
    Tensor.new_tensor: _new_tensor,
}


class _Methods(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _METHODS.get(func, func)(*args, **(kwargs or {}))


def _argument(x: Any) -> str:
    if x is None or isinstance(x, torch.device):
        return "std::monostate()"
    if isinstance(x, Tensor):
        return current.get().view(x)
    if isinstance(x, list | tuple):
        has_tensors = any(isinstance(y, Tensor) for y in x)
        return f"Views{{{', '.join(map(_argument, x))}}}" if has_tensors else f"Numbers{numbers(x)}"
    if isinstance(x, torch.dtype):
        return f"int64_t({dtype_code(x)})"
    if isinstance(x, str):
        return f"std::string({string(x)})"
    if isinstance(x, torch.layout | torch.memory_format):
        return expression(_ENUMS[x])
    return real(x) if isinstance(x, float) else expression(x)


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        path, packet, kwargs = current.get(), func.overloadpacket, kwargs or {}
        if packet is aten._local_scalar_dense:
            return item(args[0])
        if torch.Tag.inplace_view in func.tags:
            before, result = args[0].numel(), func(*args, **kwargs)
            if result.numel() > before:
                raise MemoryError(f"{func}: a tensor cannot grow in a package")
            return result
        target = kwargs.get("out")
        is_resized = isinstance(target, Tensor) and surely(target.numel() == 0)
        path.symbols.is_exact = packet in _SLICES
        result = func(*args, **kwargs)
        path.symbols.is_exact = False
        if is_resized and not surely(result.numel() == 0):  # a view of its old memory could not grow
            path.bind(result, f"empty({layout(result)})")
        tensors = [x for x in leaves(result) if isinstance(x, Tensor)]
        if packet in (*_EMPTY, *_FILLED, *_COPIES):
            path.bind(result, f"empty({layout(result)})")
        if packet in (*_FILLED, aten.zero_):
            path.value(f"fill({path.view(result)}, {_FILLED.get(packet, 0)})")
        elif packet in (*_COPIES, aten.copy_):
            path.value(f"copy({path.view(result)}, {path.view(args[packet is aten.copy_])})")
        elif writes(func) or not all(map(path.knows, tensors)):
            arguments = ", ".join(map(_argument, arguments_in_order(func, args, kwargs)))
            results = path.value(f"call_aten({', '.join(map(string, operator_name(func)))}, {{{arguments}}})")
            for n, x in enumerate(tensors):
                if not path.knows(x):
                    path.bind_sizes(x, f"{results}[{n}]")
                    path.bind(x, f"with_strides({results}[{n}], {numbers(x.stride())})")
        return result


@contextlib.contextmanager
def recording() -> Iterator[None]:
    with with_torch_function(), _Methods(), _Operators():
        yield
