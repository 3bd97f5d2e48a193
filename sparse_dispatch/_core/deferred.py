"""A dense result that is too large to make unasked, such as the indices that come with a sparse sort."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparse_dispatch.lowering.torch_internals import make_wrapper, map_instances, without_torch_function

_ASKING_FOR_METADATA = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__)
_METADATA = (Tensor.shape, Tensor.dtype, Tensor.device, Tensor.layout, Tensor.ndim, Tensor.requires_grad)


class Deferred(Tensor):
    """It is computed when it is first used."""

    _compute: Callable[[], Tensor]

    @staticmethod
    def of(
        compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        tensor = make_wrapper(Deferred, tuple(shape), dtype, device)
        tensor._compute = functools.cache(compute)
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compute().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ASKING_FOR_METADATA or any(getattr(func, "__self__", None) is x for x in _METADATA):
            with without_torch_function():
                return func(*args, **kwargs or {})
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_instances(Deferred, lambda x: x._compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
