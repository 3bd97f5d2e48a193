import copy
import gc
import itertools
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from ranks import assert_same_bits, bytes_written, counts_bytes, on_ranks
from sparse_dispatch._embeddings import token
from sparse_dispatch.distributed import _buckets
from support import close, compiled, dense64, dense_twin, sparse, stored_mask

ROWS = 40


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(ROWS, 4, sparse=True)
        self.bags = nn.EmbeddingBag(ROWS, 4, sparse=True, padding_idx=0)
        self.matrix = nn.Parameter(torch.randn(ROWS, 4))
        self.head = nn.Linear(4, 1)
        self.sparse = True

    def forward(self, ids, skipped=()):
        h = self.words(ids[:, 0]) + F.embedding(ids[:, 1], self.matrix, sparse=self.sparse)
        h = h if "bags" in skipped else h + self.bags(ids)
        return (h if "head" in skipped else self.head(h.tanh()) - 3).square().mean()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(ROWS, 4, sparse=True), nn.Linear(4, ROWS)
        self.head.weight = self.words.weight

    def forward(self, ids, skipped=()):
        h = self.words(ids[:, 0])
        return h.square().mean() if "head" in skipped else F.cross_entropy(self.head(h), ids[:, 1])


class OnlyTable(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(ROWS, 4, sparse=True)

    def forward(self, ids, skipped=()):
        return super().forward(ids).square().mean()


class Graph(nn.Module):
    def __init__(self, kind="csr"):
        super().__init__()
        self.edges, self.mixer = (
            nn.Buffer(sparse(ROWS, ROWS, kind="csr")),
            nn.Parameter(sparse(ROWS, 6, kind=kind)),
        )
        self.x = nn.Parameter(torch.randn(6, 2) / 9)

    def forward(self, ids):
        return (self.edges @ (self.mixer @ self.x))[ids].square().mean()


def batches(size):
    return torch.randint(ROWS, (size, 5, 3))


def from_other_seeds(make, rank):
    """This rank's model, and that of rank 0."""
    with torch.random.fork_rng():
        return [(torch.manual_seed(seed), make())[1] for seed in (rank, 0)]


def backward_alone(twin, ids, skipped=lambda rank: ()):
    (sum(twin(x, skipped(rank)) for rank, x in enumerate(ids)) / len(ids)).backward()


def assert_same_gradients(model, twin):
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None)
        if q.grad is not None:
            close(p.grad, q.grad, p.dtype)
            assert_same_bits(dense64(p.grad))


def train_beside(parallel, model, twin, rank, size, ours=sd.optim.Adagrad, theirs=torch.optim.Adagrad):
    optimizers = ours(model.parameters(), lr=0.1), theirs(twin.parameters(), lr=0.1)
    for _ in range(3):
        first, second = batches(size), batches(size)
        with parallel.no_sync():
            parallel(first[rank]).backward()
        parallel(second[rank]).backward()
        backward_alone(twin, first)
        backward_alone(twin, second)
        assert_same_gradients(model, twin)
        if isinstance(model, Model):
            assert all(sd.is_sparse(p.grad) for p in (model.words.weight, model.bags.weight, model.matrix))
        for module, optimizer in zip((model, twin), optimizers, strict=True):
            assert nn.utils.clip_grad_norm_(module.parameters(), 0.01) > 0.01
            optimizer.step()
            optimizer.zero_grad()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)
    assert_same_bits(*model.parameters())


@on_ranks(2, 3, 4)
def test_training_matches_one_process(rank, size):
    cases = [
        (Model, {}, sd.optim.Adagrad, torch.optim.Adagrad),
        (Model, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-6}, torch.optim.SGD, torch.optim.SGD),
        (Tied, {}, torch.optim.Adam, torch.optim.Adam),
        (OnlyTable, {}, sd.optim.SGD, torch.optim.SGD),
    ]
    for make, options, *optimizers in cases:
        model, first = from_other_seeds(make, rank)
        with sd.strict():
            train_beside(DDP(sd.wrap(model), **options), model, dense_twin(first), rank, size, *optimizers)


@on_ranks(2)
def test_other_orders_and_options(rank, size):
    model, first = from_other_seeds(Model, rank)
    parallel, calls = DDP(model), []
    parallel.register_comm_hook(None, lambda _, bucket: calls.append(1) or allreduce_hook(None, bucket))
    train_beside(sd.wrap(parallel), model, dense_twin(first), rank, size)
    assert len(calls) == 3

    again = copy.deepcopy(parallel)
    train_beside(again, again.module, dense_twin(model), rank, size)

    with mock.patch.object(_buckets, "second_gloo_group", lambda *_: None):  # as on NCCL
        train_beside(DDP(model := sd.wrap(Model())), model, dense_twin(model), rank, size)

    for make, dtype, static in itertools.product((Model, OnlyTable), (torch.half, torch.bfloat16), (0, 1)):
        model, ids = make().to(dtype), batches(size)
        parallel, alone = DDP(sd.wrap(model), static_graph=bool(static)), sd.wrap(copy.deepcopy(model))
        each = [torch.autograd.grad(alone(x), list(alone.parameters())) for x in ids]
        for _ in range(3):
            parallel.zero_grad()
            parallel(ids[rank]).backward()
            for p, *gradients in zip(model.parameters(), *each, strict=True):
                close(p.grad, sum(map(dense64, gradients)) / size, dtype)

    parallel = DDP(model := sd.wrap(Model()))
    if rank == 0:  # neither of these communicates
        with torch.no_grad():
            parallel(ids[0])
    loss = parallel(ids[rank])
    if rank == 0:
        torch.autograd.grad(loss, model.head.bias, retain_graph=True)
    loss.backward()
    assert_same_bits(dense64(model.words.weight.grad))

    del parallel, loss  # and then the model is on its own again
    gc.collect()
    model.zero_grad()
    model(ids[rank]).backward()
    assert model.words.weight.grad.indices()[0].tolist() == ids[rank, :, 0].unique().tolist()


@on_ranks(3)
def test_parameters_that_some_ranks_do_not_use(rank, size):
    cases = [
        (Model, False, lambda rank: ["bags"] * (rank == 1)),
        (Model, False, lambda rank: ["bags"]),
        (Model, True, lambda rank: [["bags"], ["head"], []][rank]),
        (Tied, True, lambda rank: ["head"] * (rank != 1)),
    ]
    for (make, searches, skipped), second_group in itertools.product(
        cases, (_buckets.second_gloo_group, None)
    ):
        model = make()
        twin, parallel = (
            dense_twin(model),
            DDP(sd.wrap(model), find_unused_parameters=searches, bucket_cap_mb=1e-6),
        )
        with mock.patch.object(_buckets, "second_gloo_group", second_group or (lambda *_: None)):
            for _ in range(3):
                parallel((ids := batches(size))[rank], skipped(rank)).backward()
                backward_alone(twin, ids, skipped)
                assert_same_gradients(model, twin)

    for make, by_all in itertools.product((Model, OnlyTable), (True, False)):
        model, ids = make(), [batches(size) for _ in range(size)]
        twin, parallel = dense_twin(model), DDP(sd.wrap(model))
        optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (model, twin)]
        with parallel.join(divide_by_initial_world_size=by_all):
            for step in range(rank + 1):
                optimizers[0].zero_grad()
                parallel(ids[step][rank]).backward()
                optimizers[0].step()
        for step in range(size):
            optimizers[1].zero_grad()
            (sum(map(twin, ids[step][step:])) / (size if by_all else size - step)).backward()
            optimizers[1].step()
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            close(p, q)


def check_graph_model(parallel, model, first, rank, size):
    twin = Graph()
    twin.edges, twin.mixer, twin.x = (
        dense64(first.edges),
        *(nn.Parameter(dense64(p)) for p in (first.mixer, first.x)),
    )
    optimizer, pattern = sd.optim.SGD(model.parameters(), lr=0.1), stored_mask(first.mixer)
    for _ in range(2):
        parallel((ids := batches(size))[rank]).backward()
        (sum(map(twin, ids)) / size).backward()
        twin.mixer.grad *= pattern
        assert_same_gradients(model, twin)
        assert (type(model.mixer.grad) is sd.SparseTensor) == (type(model.mixer) is sd.SparseTensor)
        for stepping in (optimizer, torch.optim.SGD(twin.parameters(), lr=0.1)):
            stepping.step()
            stepping.zero_grad()
    close(model.mixer, twin.mixer)


@on_ranks(2)
def test_sparse_parameters_and_buffers(rank, size):
    model, first = from_other_seeds(lambda: Graph("coo"), rank)
    sd.wrap(torch.eye(2).to_sparse())  # from the first use of the package, DDP takes native tensors too
    parallel = DDP(model)
    parallel(batches(1)[0])
    check_graph_model(sd.wrap(parallel), model, first, rank, size)

    for kind in ("coo", "csr", "bsc"):
        model, first = from_other_seeds(lambda: Graph(kind), rank)  # noqa: B023
        check_graph_model(parallel := DDP(sd.wrap(model)), model, first, rank, size)

    ids, expected = batches(1)[0], dense64(model.edges)
    with mock.patch("sparse_dispatch._patches.ddp.broadcast", side_effect=AssertionError):
        parallel(ids).backward()
    model.edges.mul_(2 + rank)
    parallel(ids).backward()
    close(model.edges, 2 * expected)


class Deep(nn.Module):
    """The late table is large enough for Dynamo to cut the graph before it."""

    def __init__(self):
        super().__init__()
        self.early, self.late = nn.Parameter(torch.randn(ROWS, 4)), nn.Embedding(70_000, 4, sparse=True)
        self.scale, self.sparse = nn.Parameter(torch.ones(4)), True

    def forward(self, ids, skipped=()):
        early = torch.embedding(self.early, ids, sparse=self.sparse)
        return (early * self.late(ids) * self.scale).square().sum()


@on_ranks(2)
def test_the_builtin_lookup(rank, size):
    model, first = from_other_seeds(Deep, rank)
    parallel = DDP(sd.wrap(model))
    train_beside(parallel, model, dense_twin(first), rank, size, sd.optim.SGD, torch.optim.SGD)
    parallel(batches(1)[0]).backward()
    assert type(model.early.grad) is sd.SparseTensor


@on_ranks(2)
def test_compiled_models(rank, size):
    model, first = from_other_seeds(Graph, rank)
    compiled(model)  # from the first use of the backend, DDP takes native tensors too
    check_graph_model(compiled(DDP(model), fullgraph=False), model, first, rank, size)

    orders = [
        lambda model: compiled(DDP(model), fullgraph=False),
        lambda model: DDP(compiled(model)),
        lambda model: DDP(compiled(sd.wrap(model))),
    ]
    for make in orders:
        model, first = from_other_seeds(Deep, rank)
        train_beside(
            parallel := make(model), model, dense_twin(first), rank, size, sd.optim.SGD, torch.optim.SGD
        )

    lookups_done = []
    with mock.patch.object(token, "own_terms_of_batch", wraps=token.own_terms_of_batch) as after_lookup:
        model.late.weight.register_hook(lambda _: lookups_done.append(after_lookup.call_count))
        parallel(batches(1)[0]).backward()
    assert (lookups_done, after_lookup.call_count) == ([1], 2)
    assert sd.is_sparse(model.early.grad) and sd.is_sparse(model.late.weight.grad)

    stock = DDP(nn.Embedding(ROWS, 4, sparse=True))
    stock(torch.tensor([rank])).sum().backward()
    assert type(stock.module.weight.grad) is torch.Tensor


class Chain(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width, sparse=True) for _ in range(3))
        self.meanwhile = lambda _: None

    def forward(self, ids):
        h = self.tables[2](ids[:1]) + self.tables[0](ids[:1])
        h.register_hook(self.meanwhile)
        return (h * self.tables[1](ids)).sum()


@on_ranks(2)
def test_tables_share_messages_which_leave_during_backward(rank, size):
    parallel, ids = DDP(model := sd.wrap(Chain(10_000, 64))), torch.arange(5000) + rank
    real, shared, sent = _buckets.summed_gradients, [], threading.Event()

    def watched(parameters, *rest):
        shared.append(len(parameters))
        sums = real(parameters, *rest)
        sent.set()
        return sums

    with mock.patch.object(_buckets, "summed_gradients", watched):
        parallel(ids).backward()
        sent.clear()
        model.meanwhile = lambda _: shared.append("averaged" if sent.wait(60) else "not sent")
        parallel(ids).backward()
    assert shared == [3, 1, "averaged", 2]


@counts_bytes
@on_ranks(2)
def test_only_touched_rows_travel(rank, size):
    parallel, ids = DDP(sd.wrap(nn.Embedding(100_000, 64, sparse=True))), torch.arange(500).repeat(3) + rank
    assert bytes_written(lambda: parallel(ids).sum().backward()) / size == pytest.approx(
        501 * (4 + 256), rel=0.02
    )


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.words = nn.Parameter(torch.ones(ROWS, 4)), nn.Embedding(ROWS, 4, sparse=True)

    def forward(self, ids, sparse=False, passes=0):
        h = F.embedding(ids, self.matrix, sparse=sparse) + (0 if passes else self.words(ids))
        for _ in range(passes):
            h = checkpoint(lambda h: h + self.words(ids), h, use_reentrant=True)
        return h.sum()


@on_ranks(2)
def test_errors_and_warnings(rank, size):
    with pytest.raises(
        ValueError, match=r"rank 0 has weight with shape \(5, 2\).*rank 1 has weight with shape \(6"
    ):
        DDP(sd.wrap(nn.Embedding(5 + rank, 2, sparse=True)))
    with pytest.raises(ValueError, match=r"rank 1 has weight with .* dtype float16"):
        DDP(sd.wrap(nn.Embedding(5, 2, sparse=True, dtype=torch.half if rank else None)))

    parallel, ids = DDP(model := sd.wrap(Late())), torch.tensor([rank])
    expected = (torch.arange(ROWS) < size)[:, None].expand(-1, 4) / size
    parallel(ids, passes=1).backward()
    close(model.words.weight.grad, expected)
    with pytest.warns(sd.FallbackWarning, match="the first forward pass did not look up"):
        parallel(ids, sparse=True).backward()
    close(model.matrix.grad, 2 * expected)
    with pytest.raises(RuntimeError, match=r"words.weight got its gradient twice"):
        parallel(ids, passes=2).backward()

    parallel = DDP(model := sd.wrap(Late()), static_graph=True)
    for step in (1, 2):
        parallel(ids, passes=2).backward()
        close(model.words.weight.grad, 2 * step * expected)
