import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import sparse_dispatch as sd
from ranks import run
from support import sparse

TIMEOUT = 2


def carry_on_without_rank_1(rank, size, fate):
    groups = [dist.new_group() for _ in range(4)]  # a failure breaks its group
    meshes = [dist.DeviceMesh.from_group(group, "cpu") for group in groups[2:]]
    parallel, ids = (
        DDP(sd.wrap(nn.Embedding(9, 2, sparse=True)), process_group=groups[1]),
        torch.tensor([1, 8]),
    )
    table, a = (
        sd.distributed.ShardedEmbedding(9, 2, meshes[0]),
        sd.distributed.ShardedMatrix(sparse(2, 6), meshes[1]),
    )
    sd.distributed.all_reduce(sparse(4, 4))
    for group in groups:
        dist.barrier(group)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT), group)
    parallel.module(ids)  # which builds the kernel, so that the ranks go on together
    dist.barrier()
    loss = parallel(ids).sum()
    dist.barrier()
    if rank == 1:
        return os._exit(1) if fate == "dies" else None  # or else it stays, and is silent
    steps = [
        lambda: sd.distributed.all_reduce(sparse(4, 4), group=groups[0]),
        loss.backward,
        lambda: table(ids),
        lambda: a @ torch.ones(2),
    ]
    for step in steps:
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=r"Connection|Timed out|timeout"):
            step()
        assert time.monotonic() - start < 30  # the groups were made with a timeout of half an hour


@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_the_other_ranks_fail_within_the_timeout(fate):
    run(carry_on_without_rank_1, 3, fate=fate, may_die=[1])
