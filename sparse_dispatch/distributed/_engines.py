"""Reaches the engines of data-parallel training."""

import functools

import torch.distributed as dist

from sparse_dispatch.distributed import _ddp, _deepspeed


@functools.cache
def install() -> None:
    """Called when the first model is wrapped, compiled or sharded, so that other programs never see this."""
    if dist.is_available():
        _ddp.install()
        _deepspeed.install()
