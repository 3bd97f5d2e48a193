"""Models under `fully_shard` end where one dense process does."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from lowered import without_inductor
from ranks import assert_same_bits, on_ranks, run
from sparse_dispatch.distributed import ShardedEmbeddingBag
from support import close

MASK = torch.arange(24).view(6, 4) % 5 < 2


class Model(nn.Module):
    """Without a mesh it is dense."""

    def __init__(self, mesh=None, checkpoints=False):
        super().__init__()
        self.large = ShardedEmbeddingBag(23, 4, mesh) if mesh else nn.EmbeddingBag(23, 4)
        self.small = nn.Embedding(23, 4, sparse=bool(mesh))
        self.pruned, self.head, self.checkpoints = nn.Linear(4, 6), nn.Linear(6, 1), checkpoints
        weight = self.pruned.weight.detach() * MASK
        self.pruned.weight = nn.Parameter(weight.to_sparse_csr() if mesh else weight)

    def forward(self, ids):
        x = self.large(ids) * self.small(ids[:, 0])
        x = checkpoint(self.pruned, x, use_reentrant=False) if self.checkpoints else self.pruned(x)
        return self.head(x.tanh()).square().mean()


def pair(mesh, **options):
    torch.manual_seed(0)
    twin, model = Model(), Model(mesh, **options)
    model.load_state_dict({**twin.state_dict(), "pruned.weight": twin.pruned.weight.detach().to_sparse_csr()})
    twin.double().pruned.weight.register_hook(lambda grad: grad * MASK)
    warnings.filterwarnings("ignore", category=sd.FallbackWarning)
    return sd.wrap(model), twin


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x.to_dense()


def agree(model, twin):
    for name, x in model.state_dict().items():
        close(whole(x), twin.state_dict()[name])
    assert model.pruned.weight._nnz() == MASK.sum()
    assert_same_bits(model.pruned.weight.values())


def batch(step, rank=0, size=1):
    return torch.randint(23, (12, 2), generator=torch.Generator().manual_seed(step)).chunk(size)[rank]


def train(model, optimizer, steps, rank=0, size=1):
    norms = []
    for step in steps:
        for micro in range(2):
            getattr(model, "set_requires_gradient_sync", bool)(micro == 1 or step == 0)
            model(batch(2 * step + micro, rank, size)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.01)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


OPTIMIZERS = {"Adagrad": {"lr": 0.1, "initial_accumulator_value": 1e-4}, "Adam": {"lr": 0.01, "eps": 1e-4}}


def train_from_checkpoint(rank, size, folder, first):
    mesh = init_device_mesh("cpu", (size,))
    for name, options in OPTIMIZERS.items():
        model, twin = pair(mesh)
        for module in (model.pruned, model):
            fully_shard(module, mesh=mesh)
        optimizer = getattr(sd.optim, name)(model.parameters(), **options)
        if first:
            weights, state = get_state_dict(model, optimizer)
            dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder / f"{name}{first}")
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        norms = train(model, optimizer, range(first, first + 2), rank, size)
        twin.large.sparse = name == "Adam"  # which leaves the other rows of a sharded table alone
        theirs = getattr(sd.optim if name == "Adam" else torch.optim, name)(twin.parameters(), **options)
        expected = train(sd.wrap(twin), theirs, range(first + 2))
        assert norms == pytest.approx(expected[first:], rel=1e-4) and min(norms) > 0.01
        agree(model, twin)
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / f"{name}{first + 2}")
        full = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=full)
        set_model_state_dict(model, weights, options=StateDictOptions(True, broadcast_from_rank0=True))
        agree(model, twin)


def test_training_goes_on_from_a_checkpoint_at_another_size(tmp_path):
    run(train_from_checkpoint, 2, folder=tmp_path, first=0)
    run(train_from_checkpoint, 3, folder=tmp_path, first=2)


@on_ranks(2)
def test_compiled(rank, size):
    model, twin = pair(mesh := init_device_mesh("cpu", (size,)))
    with without_inductor():
        train(
            sd.compile(fully_shard(model, mesh=mesh)),
            sd.optim.SGD(model.parameters(), lr=5),
            range(2),
            rank,
            size,
        )
    train(twin, torch.optim.SGD(twin.parameters(), lr=5), range(2))
    agree(model, twin)


@on_ranks(4)
def test_two_dimensions(rank, size):
    model, twin = pair(init_device_mesh("cpu", (size,)))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    with torch.no_grad():
        model.pruned.weight.mul_(1 + rank)  # rank 0's is copied
    train(fully_shard(model, mesh=grid), torch.optim.SGD(model.parameters(), lr=5), range(2), rank, size)
    train(twin, torch.optim.SGD(twin.parameters(), lr=5), range(2))
    agree(model, twin)
    with pytest.raises(NotImplementedError, match="give the table a one-dimensional mesh of all of those"):
        fully_shard(Model(grid["shards"]), mesh=grid)


@on_ranks(2)
def test_mixed_precision_and_another_divisor(rank, size):
    model, twin = pair(mesh := init_device_mesh("cpu", (size,)), checkpoints=True)
    weight, policy = model.pruned.weight, MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(model, mesh=mesh, mp_policy=policy).set_gradient_divide_factor(8)
    model.set_force_sum_reduction_for_comms(True)
    for step in range(2):
        (loss := model(batch(step, rank, size))).backward()
        (twin(batch(step)) * size / 8).backward()
    assert (
        loss.dtype == torch.bfloat16 and model.pruned.weight is weight and weight.grad.dtype == torch.float32
    )
    for name in ("pruned", "small", "head"):
        found, expected = whole(getattr(model, name).weight.grad), getattr(twin, name).weight.grad
        assert (found - expected).norm() < 0.03 * expected.norm()


@on_ranks(2)
def test_a_whole_table_is_a_fallback_and_ignored_parameters_stay_so(rank, size):
    model = sd.wrap(
        nn.Sequential(nn.Embedding(23, 4, sparse=True), Model(init_device_mesh("cpu", (size,))).pruned)
    )
    alone = copy.deepcopy(model)
    fully_shard(model, ignored_params={model[1].weight})
    with pytest.warns(sd.FallbackWarning, match="ShardedEmbeddingBag sends only the rows"):
        for m in (model, alone):
            m(batch(0, rank, size)).sum().backward()
    close(model[1].weight.grad, alone[1].weight.grad.to_dense())


@on_ranks(2)
def test_what_cannot_be_sharded_names_the_way_out(rank, size):
    layer = sd.wrap(Model(mesh := init_device_mesh("cpu", (size,))).pruned)
    with pytest.raises(NotImplementedError, match="cannot be flattened; use fully_shard"):
        FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    with pytest.raises(NotImplementedError, match=r"use distributed.ShardedMatrix|on torch 2\.11"):
        distribute_tensor(layer.weight.detach(), mesh, [Shard(0)])
