"""Lets `broadcast_from_rank0` load a state dict with sparse tensors, for which the ranks would wait forever.

It sends a tensor into a dense one of its shape, but pickles anything else. So sparse tensors go in a box.
"""

from typing import Any, NamedTuple

from torch import Tensor

from sparse_dispatch._core.layout import is_sparse
from sparse_dispatch._core.native import wrap_tensor
from sparse_dispatch._patches.after_import import after_import
from sparse_dispatch._patches.manifest import CHECKPOINTS
from sparse_dispatch._patches.patching import calling, patch, wrapping


class _Box(NamedTuple):
    tensor: Tensor


def _broadcast(stock: Any, whole: dict[str, Any], local: dict[str, Any], device: Any, **options: Any) -> None:
    boxed = {key: _Box(x.detach().cpu()) if is_sparse(x) else x for key, x in whole.items()}
    stock(boxed, local, device, **options)
    for key, x in local.items():
        if isinstance(x, _Box):
            local[key] = wrap_tensor(x.tensor).to("cpu" if options.get("cpu_offload") else device)


def install() -> None:
    after_import(
        "torch.distributed.checkpoint.state_dict",
        lambda _: patch(CHECKPOINTS, lambda: wrapping(CHECKPOINTS, calling, broadcast_state_dict=_broadcast)),
    )
