"""Each distributed feature on each device: over gloo on the CPU, and over NCCL on GPUs."""

import itertools
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

import sparse_dispatch as sd
from ranks import assert_same_bits, on_ranks
from sparse_dispatch.distributed import _traffic
from support import close, dense64, dense_twin, same_gradients, sparse, stored_mask

# One rank, so that a machine with one GPU runs something.
on_one_rank_and_two = on_ranks(1, 2)


@on_one_rank_and_two
def test_collectives(rank, size, device):
    for algorithm, kind in itertools.product(("all_gather", "by_owner", "dense"), ("messy_coo", "csr")):
        terms = [sparse(12, 8, kind=kind, device=device) for _ in range(size)]
        with mock.patch.object(_traffic, "choose", return_value=algorithm):
            sd.distributed.all_reduce(total := sd.wrap(terms[rank].clone()))
        close(total, sum(map(dense64, terms)))
        assert_same_bits(total.values())
        sd.distributed.broadcast(first := sd.wrap(terms[rank].clone()), 0)
        close(first, terms[0])


@on_one_rank_and_two
def test_ddp(rank, size, device):
    model = nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 1))
    twin, ids = dense_twin(model), torch.randint(20, (size, 5, 3))
    parallel = DDP(sd.wrap(model.to(device)))
    parallel(ids[rank].to(device)).square().mean().backward()
    twin(ids.flatten(0, 1)).square().mean().backward()
    same_gradients(model, twin)


@on_one_rank_and_two
def test_a_sharded_table(rank, size, device):
    table = sd.distributed.ShardedEmbedding(23, 4, init_device_mesh(device, (size,)), device=device)
    whole = dense64(table.state_dict()["weight"].full_tensor()).requires_grad_()
    ids, rows = torch.randint(23, (size, 9)), table.local_rows
    (found := table(ids[rank].to(device))).square().sum().backward()
    (whole[ids].square().sum() / size).backward()
    close(found, whole[ids[rank]])
    close(table.weight.grad, whole.grad[rows.start : rows.stop])


@on_one_rank_and_two
def test_a_sharded_matrix(rank, size, device):
    blocks, x = [sparse(6, 6 * size, kind="csr", device=device) for _ in range(size)], torch.randn(size, 6, 3)
    twins, wide = [dense64(block).requires_grad_() for block in blocks], x.double().requires_grad_()
    a = sd.distributed.ShardedMatrix(blocks[rank].requires_grad_(), init_device_mesh(device, (size,)))
    (found := a @ (mine := x[rank].to(device).requires_grad_())).square().sum().backward()
    (expected := torch.stack(twins) @ wide.flatten(0, 1)).square().sum().backward()
    close(found, expected[rank])
    close(mine.grad, wide.grad[rank])
    close(blocks[rank].grad, twins[rank].grad * stored_mask(blocks[rank]))
