import copy
import itertools
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

import sparse_dispatch as sd
from ranks import assert_same_bits, on_ranks, run
from sparse_dispatch.distributed import ShardedEmbedding, ShardedEmbeddingBag
from support import close, largest_allocation


def whole(table):
    return table.state_dict()["weight"].full_tensor()


def own(table, x):
    return x[table.local_rows.start : table.local_rows.stop]


@on_ranks(2, 3, 4)
def test_lookups_and_gradients_match_a_whole_table(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    cases = [
        (ShardedEmbedding, nn.Embedding, {"padding_idx": -2}, torch.float32),
        (ShardedEmbedding, nn.Embedding, {}, torch.bfloat16),
        (ShardedEmbeddingBag, nn.EmbeddingBag, {"mode": "sum"}, torch.float32),
        (ShardedEmbeddingBag, nn.EmbeddingBag, {"mode": "mean", "padding_idx": 1}, torch.float32),
        (ShardedEmbeddingBag, nn.EmbeddingBag, {"mode": "max", "include_last_offset": True}, torch.float32),
    ]
    for (ours, theirs, options, dtype), rows in itertools.product(cases, (2, 23)):
        table = ours(rows, 4, mesh, dtype=dtype, **options)
        twin = theirs.from_pretrained(whole(table).double(), freeze=False, **options)
        for other in range(size):
            count = 0 if other == 1 and rows == 2 else 7 + other
            arguments = [torch.randint(rows, (count,))]
            arguments += [torch.tensor([0, count // 2, count // 2, count])] * (theirs is nn.EmbeddingBag)
            arguments += [torch.randn(count)] * (options.get("mode") == "sum")
            expected = twin(*[x.double() if x.is_floating_point() else x for x in arguments])
            upstream = torch.randn(expected.shape).to(dtype)
            expected.backward(upstream.double() / size)
            if other == rank:
                with sd.strict():
                    (result := table(*arguments)).backward(upstream)
                close(result, expected, dtype)
        assert sd.is_sparse(table.weight.grad)
        close(table.weight.grad, own(table, twin.weight.grad), dtype)


class Model(nn.Module):
    def __init__(self, mesh=None):
        super().__init__()
        self.table = ShardedEmbeddingBag(23, 4, mesh) if mesh else nn.EmbeddingBag(23, 4, sparse=True)
        self.small, self.head = nn.Embedding(23, 4, sparse=True), nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.table(ids) * self.small(ids[:, 0])).square().mean()


def train(model, optimizer, steps, rank=0, size=1):
    for step in steps:
        ids = torch.randint(23, (12, 2), generator=torch.Generator().manual_seed(step))
        model(ids.chunk(size)[rank]).backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
        optimizer.step()
        optimizer.zero_grad()


OPTIMIZERS = {
    "adam": lambda parameters: sd.optim.Adam(parameters, lr=0.1),
    "rowwise": lambda parameters: sd.optim.RowwiseAdagrad(parameters, lr=0.1),
    "stock": lambda parameters: torch.optim.SGD(parameters, lr=5, momentum=0.9),
}


def train_from_checkpoint(rank, size, folder, first, dies=False):
    """Two steps with each optimizer, which must end where one process does."""
    mesh, alone = init_device_mesh("cpu", (size,)), sd.wrap(Model())
    for name, make in OPTIMIZERS.items():
        model, twin = sd.wrap(Model(mesh)), copy.deepcopy(alone).double()
        parallel, optimizer = DDP(model), make(model.parameters())
        if first:
            state = dict(zip(("model", "optimizer"), get_state_dict(parallel, optimizer), strict=True))
            dcp.load(state, checkpoint_id=folder / f"{name}{first}")
            set_state_dict(
                parallel, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        else:
            model.load_state_dict(alone.state_dict())
        train(parallel, optimizer, range(first, first + 2), rank, size)
        train(twin, make(twin.parameters()), range(first + 2))
        close(whole(model.table), twin.table.weight)
        close(model.head.weight, twin.head.weight)
        assert_same_bits(model.head.weight, model.small.weight)
        state = dict(zip(("model", "optimizer"), get_state_dict(parallel, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / f"{name}{first + 2}")
    if dies:
        writer = dcp.FileSystemWriter(folder / "unfinished")
        if rank == 1:
            writer.write_data = lambda *_: os._exit(1)
        with pytest.raises((RuntimeError, dcp.CheckpointException)):
            dcp.save(state, storage_writer=writer)
        assert not (folder / "unfinished" / ".metadata").exists()


def test_checkpoints_load_at_another_size_even_after_a_death(tmp_path):
    run(train_from_checkpoint, 2, folder=tmp_path, first=0, dies=True, may_die=[1])
    run(train_from_checkpoint, 4, folder=tmp_path, first=2)
    run(train_from_checkpoint, 3, folder=tmp_path, first=4)


@on_ranks(4)
def test_no_rank_holds_the_whole_table(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    with largest_allocation() as largest:
        torch.manual_seed(1)
        table = ShardedEmbedding(50_001, 16, mesh)
        optimizer = sd.optim.Adagrad(table.parameters())
        table(torch.randint(50_001, (100,))).sum().backward()
        optimizer.step()
        table.load_state_dict(table.state_dict())
        optimizer.load_state_dict(optimizer.state_dict())
    assert largest[0] <= 12_501 * 16 * 4

    pairs = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "rows"))
    tables = [
        ShardedEmbedding(9000, 2, m, device="meta").to_empty(device="cpu") for m in (mesh, pairs["rows"])
    ]
    for table in tables:
        torch.manual_seed(1)
        table.reset_parameters()
    values = whole(tables[0])
    assert torch.equal(values, whole(tables[1]))
    assert len(values.unique(dim=0)) == 9000 and values.std().item() == pytest.approx(1, abs=0.05)

    with pytest.raises(ValueError, match="needs a DeviceMesh of one dimension"):
        ShardedEmbedding(9, 2, pairs)
    with pytest.raises(NotImplementedError, match="a table is sharded over the ranks"):
        DDP(tables[1])

    for table in (tables[0], copy.deepcopy(tables[0])):  # with no replicated parameter at all
        parallel = torch.compile(DDP(table), backend="sparse_dispatch")
        for _ in range(2):
            parallel(torch.tensor([rank * 2000])).sum().backward()
        assert torch.equal(whole(table), values)
        expected = torch.zeros(9000, 2).index_fill(0, torch.arange(size) * 2000, 2 / size)
        close(table.weight.grad, own(table, expected))


@on_ranks(2)
def test_bad_input_on_one_rank_raises_on_all(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    with pytest.raises(ValueError, match=r"rank 1 has a table with shape \(10, 2\)"):
        ShardedEmbedding(9 + rank, 2, mesh)
    table, ids = ShardedEmbeddingBag(9, 2, mesh, average_gradients=False), torch.tensor([3, 8])
    with pytest.raises(ValueError, match=r"id 9 .* out of range for a table of 9 rows"):
        table(ids[None] + rank)
    with pytest.raises(ValueError, match="the ids must be int32 or int64"):
        table(ids[None].float() if rank else ids[None])
    with pytest.raises(ValueError, match="the last offset, 6, is past the 2 ids"):
        table(ids, torch.tensor([0, 1 + 5 * rank]))
    with (
        pytest.raises(ValueError, match=r"rank 0 has .* without a gradient"),
        torch.set_grad_enabled(bool(rank)),
    ):
        table(ids[None])
    with pytest.raises(ValueError, match=r"weight has shape \(5, 2\), but there are 9 rows in all"):
        table.load_state_dict({"weight": torch.ones(5, 2)})
    table(ids[None]).sum().backward()
    close(table.weight.grad, own(table, torch.zeros(9, 2).index_fill(0, ids, 1)))
