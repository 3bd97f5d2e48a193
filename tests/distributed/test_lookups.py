"""Many sharded tables share their messages."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import sparse_dispatch as sd
from lowered import without_inductor
from ranks import bytes_written, counts_bytes, on_ranks
from sparse_dispatch.distributed import ShardedEmbedding, ShardedEmbeddingBag, look_up
from support import close

TABLES = [
    (23, 4, {"mode": "sum"}),
    (2, 6, {"mode": "mean", "padding_idx": 1}),
    (9, 4, {"padding_idx": 0}),
    (40, 3, {"mode": "max"}),
    (7, 6, {"mode": "sum", "padding_idx": 6}),
]


class Model(nn.Module):
    def __init__(self, mesh=None):
        super().__init__()
        kinds = (ShardedEmbedding, ShardedEmbeddingBag) if mesh else (nn.Embedding, nn.EmbeddingBag)
        self.tables = nn.ModuleList(
            kinds["mode" in options](rows, width, *[mesh] * bool(mesh), **options)
            for rows, width, options in TABLES
        )

    def forward(self, features):
        return torch.cat(
            [table(*x).mul_(2) for table, x in zip([*self.tables, self.tables[0]], features, strict=True)], 1
        )


def together(model, features):
    return torch.cat(look_up([*model.tables, model.tables[0]], features), 1) * 2


def features_of(seed, dtype):
    torch.manual_seed(seed)
    features = []
    for number, (rows, _, options) in enumerate([*TABLES, TABLES[0]]):
        count = (5, 0, 1, 8)[(seed + number) % 4] if options.get("mode") else 3
        features.append(
            [torch.randint(rows, (count,)), torch.tensor([0, count // 2, count // 2])][
                : 1 + ("mode" in options)
            ]
        )
    features[0].append(torch.randn(len(features[0][0])).to(dtype).requires_grad_())
    return features


@contextlib.contextmanager
def counting_messages():
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls:
        yield calls


@on_ranks(3, 2)
def test_unlike_tables_take_four_messages(rank, size):
    model, twin = Model(init_device_mesh("cpu", (size,))), Model().double()
    twin.load_state_dict({name: x.full_tensor() for name, x in model.state_dict().items()})
    compiled = sd.compile(model, fullgraph=True)
    for step, call in enumerate([lambda features: together(model, features), compiled, compiled, compiled]):
        model.zero_grad(), twin.zero_grad()
        with counting_messages() as calls, without_inductor(), sd.strict():
            (result := call(features := features_of(step + rank, torch.float32))).sin().sum().backward()
        assert calls.call_count == 4
        for other in range(size):
            (
                (expected := twin(theirs := features_of(step + other, torch.float64))).sin().sum() / size
            ).backward()
            if other == rank:
                close(result, expected)
                close(features[0][2].grad, theirs[0][2].grad * size)
        for table, whole in zip(model.tables, twin.tables, strict=True):
            close(table.weight.grad, whole.weight.grad[table.local_rows.start : table.local_rows.stop])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1

    features[3][0] = features[3][0].new_tensor([39 + rank] * 8)
    with pytest.raises(ValueError, match="out of range for a table of 40 rows"):
        compiled(features)
    with pytest.raises(TypeError, match="needs sharded tables, not a EmbeddingBag"):
        look_up(twin.tables[:1], features[:1])


@on_ranks(2)
def test_what_cannot_be_made_first_breaks_the_graph(rank, size):
    table = ShardedEmbedding(9, 4, init_device_mesh("cpu", (size,)))

    def chained(ids):
        return table(table(ids).argmax(1)) + table(ids % 3)

    def rewritten(ids):
        return table(ids + 0) + table(ids.fill_(2))

    def without_grad(ids):
        with torch.no_grad():
            first = table(ids)
        return first * table(ids)

    for function in (chained, rewritten, without_grad):
        found = []
        for call in (function, sd.compile(function), torch.compile(function, backend="eager")):
            with without_inductor():
                result = call(torch.tensor([1, 8 - rank]))
                found.append([result, torch.autograd.grad(result.sum(), table.weight)[0].to_dense()])
        torch.testing.assert_close(found[1:], found[:1] * 2)


@on_ranks(2)
def test_through_inductor(rank, size):
    model = Model(init_device_mesh("cpu", (size,)))
    compiled, found = sd.compile(model, fullgraph=True), []
    for call in (model, compiled):
        result = call(features_of(rank, torch.float32))
        found.append([result, *(x.to_dense() for x in torch.autograd.grad(result.sum(), model.parameters()))])
    torch.testing.assert_close(*found)


@counts_bytes
@on_ranks(2)
def test_traffic_follows_the_rows_touched(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    for rows, touched in ((2000, 500), (100_000, 500), (100_000, 2000)):
        tables = [ShardedEmbeddingBag(rows, 16, mesh) for _ in range(3)]
        ids = (torch.arange(touched) + (1 - rank) * rows // 2).repeat(2).view(-1, 4)
        sent = bytes_written(lambda: sum(look_up(tables, [ids] * 3)).sum().backward())  # noqa: B023
        assert sent == pytest.approx(size * 3 * touched * (4 + 2 * 16 * 4), rel=0.02)
