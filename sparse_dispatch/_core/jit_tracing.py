"""`torch.jit.trace` sees a native tensor in place of each of ours.

A rule would read the tensor's arrays, which the tracer knows nothing of and would freeze. So the trace holds
the stock operators. When it runs on our tensors, those reach the rules through `__torch_dispatch__`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sparse_dispatch._core.native import unwrap_tensor
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import map_instances, outside_jit_trace, trace_in_place_of


def _twin(a: SparseTensor) -> torch.Tensor:
    with outside_jit_trace(), torch.no_grad():
        native = unwrap_tensor(a)
    trace_in_place_of(a, native)
    return native


def trace_natively(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name.endswith("_") and not name.endswith("__") and isinstance(args[0], SparseTensor):
        raise NotImplementedError(
            f"{name}: torch.jit.trace cannot record a write to a wrapped tensor; trace the unwrapped model"
        )
    args, kwargs = map_instances(SparseTensor, _twin, (args, kwargs))
    try:
        return func(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        error.add_note(
            "A trace holds only stock operators. sparse_dispatch.export has those of this package."
        )
        raise
