"""Hands 2:4 weights to torch's semi-structured kernels, which run on a GPU's sparse tensor cores."""

import torch
from torch import Tensor
from torch.sparse import SparseSemiStructuredTensor

from sparse_dispatch._pruning.formats import is_two_of_four

_MULTIPLE = 64  # what both of torch's backends accept for both sides


def has_sparse_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def suits(kept: Tensor, dtype: torch.dtype) -> bool:
    """`kept` is outputs x inputs."""
    return (
        has_sparse_tensor_cores(kept.device)
        and dtype in (torch.float16, torch.bfloat16)
        and all(side % _MULTIPLE == 0 for side in kept.shape)
        and is_two_of_four(kept)
    )


def holds(weight: Tensor) -> bool:
    return isinstance(weight, SparseSemiStructuredTensor)


def compressed(dense: Tensor) -> Tensor:
    return torch.sparse.to_sparse_semi_structured(dense.contiguous())
