"""Reaches the parts of torch and DeepSpeed that never ask a tensor subclass; `manifest.py` lists them.

Importing the package patches nothing, so that a program that does not use it never sees these.
"""

import functools

import torch.distributed as dist

from sparse_dispatch._core.activation import first_shard, first_use


# Threads may get here together, which `patch` allows for. If a filter makes a warning an error, nothing is
# cached, and the next call goes on to the other features.
@functools.cache
def _install() -> None:
    from sparse_dispatch._patches import (
        collate,
        exporting,
        flop_counter,
        func,
        grad_scaler,
        initialisers,
        lookups,
        masked,
        moving,
        optimizers,
        pretrained,
        torchscript,
    )

    for patched in (func, masked, optimizers, grad_scaler, lookups, initialisers, collate, flop_counter):
        patched.install()
    for saving in (exporting, pretrained, torchscript):
        saving.install()
    moving.install()
    if dist.is_available():
        from sparse_dispatch._patches import checkpoints, ddp, deepspeed, fsdp

        ddp.install()
        deepspeed.install()
        fsdp.install()
        checkpoints.install()


def _install_for_shards() -> None:
    from sparse_dispatch._patches import shards

    _install()
    shards.install()


first_use.listeners.append(_install)
first_shard.listeners.append(_install_for_shards)
