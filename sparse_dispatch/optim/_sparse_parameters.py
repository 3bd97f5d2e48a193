"""A sparse parameter as optimizers see it: a dense vector of values, on a pattern that a step never changes.

Its state is kept as sparse tensors, so that it follows the parameter when that is pruned or reloaded.
"""

from typing import Any

from torch import Tensor

from sparse_dispatch._core.autograd import from_values
from sparse_dispatch._core.entries import coalesced
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._core.sampling import sample
from sparse_dispatch._core.tensor import SparseTensor
from sparse_dispatch.lowering.torch_internals import count_as_written


def values_and_gradient(p: SparseTensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Under no_grad, for a step that is about to write to the values."""
    if not p._pattern.is_coalesced:  # or a position would take one step for each of its duplicates
        merged = coalesced(p)
        p._contents.pattern, p._contents.values = merged._pattern, merged._stored
    count_as_written(p)
    return p._stored.detach(), sample(grad, p._pattern)


def state_as_values(p: SparseTensor, state: dict[str, Any]) -> dict[str, Any]:
    def convert(x: Any) -> Any:
        return sample(wrap_tensor(x), p._pattern) if isinstance(x, Tensor) and x.shape == p.shape else x

    return {key: convert(x) for key, x in state.items()}


def state_as_sparse(p: SparseTensor, state: dict[str, Any]) -> dict[str, Any]:
    def convert(x: Any) -> Any:
        if isinstance(x, Tensor) and x.shape == p._stored.shape:
            x = from_values(p._pattern, x)
            x._is_saved_natively = True
        return x

    return {key: convert(x) for key, x in state.items()}
