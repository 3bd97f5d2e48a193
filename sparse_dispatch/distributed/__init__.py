"""Sparse tensors across the ranks of `torch.distributed`: collectives, and sharding by rows.

DistributedDataParallel, FSDP2 and DeepSpeed need nothing from here: they take wrapped and compiled models.
"""

from sparse_dispatch.distributed._collectives import all_gather, all_reduce, broadcast
from sparse_dispatch.distributed._matrix import ShardedMatrix
from sparse_dispatch.distributed._tables import ShardedEmbedding, ShardedEmbeddingBag, look_up

__all__ = [
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedMatrix",
    "all_gather",
    "all_reduce",
    "broadcast",
    "look_up",
]

for _kind in (ShardedEmbedding, ShardedEmbeddingBag, ShardedMatrix):
    _kind.__module__ = __name__  # what a pickle names
