"""The number of ids never causes a recompile, and marking it changes no result."""

import contextlib
import itertools

import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from lowered import without_inductor
from support import close, compiled, dense_twin, same_gradients

COUNTS = [(5, 5), (0, 3), (1, 0), (0, 0), (1, 1), (9, 2)]


class Bags(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.bags = nn.ModuleList(nn.EmbeddingBag(10, 4, mode="sum", sparse=True) for _ in range(2))
        self.rows = nn.Embedding(10, 4, sparse=True)

    def forward(self, ids, offsets, weights):
        return torch.cat(
            [self.function(self, bag, ids[i], offsets[i], weights[i]) for i, bag in enumerate(self.bags)], 1
        )


def batch(counts):
    """As views of one buffer, which is how loaders hand them out."""
    ids, weights = torch.randint(10, (sum(counts),)).split(counts), torch.randn(sum(counts)).split(counts)
    return list(ids), [torch.tensor([0, n // 2, n]) for n in counts], list(weights)


def graphs_for(counters, function, all_counts=COUNTS, **options):
    model = Bags(function)
    twin, run = dense_twin(model), compiled(model, **options)
    for counts in all_counts:
        ids, offsets, weights = batch(counts)
        result, expected = run(ids, offsets, weights), twin(ids, offsets, [x.double() for x in weights])
        close(result, expected)
        for m, output in ((model, result), (twin, expected)):
            (output.sin().sum() + 0 * sum(p.sum() for p in m.parameters() if m is twin)).backward()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert p.grad is None or type(p.grad) is sd.SparseTensor
        close(torch.zeros_like(p) if p.grad is None else p.grad, q.grad)
    return counters["stats"]["unique_graphs"]


def test_with_inductor(fresh_compiler):
    def hashed_and_weighted(m, bag, ids, offsets, weights):
        return bag(ids * 7 % 10, offsets, weights.tanh())

    assert graphs_for(fresh_compiler, hashed_and_weighted, COUNTS[1:]) == 1


FORMS = {
    "plain": lambda m, bag, ids, offsets, weights: bag(ids, offsets),
    "weighted": lambda m, bag, ids, offsets, weights: bag(ids.int(), offsets.int(), weights),
    "learned weights": lambda m, bag, ids, offsets, weights: bag(ids, offsets, weights * m.rows(ids)[:, 0]),
}


@pytest.mark.parametrize("options", [{}, {"fullgraph": False}, {"dynamic": True}], ids=str)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_graph(fresh_compiler, form, options):
    with without_inductor():
        assert graphs_for(fresh_compiler, form, **options) == 1


def test_rows_that_turn_out_to_be_ragged(fresh_compiler):
    with without_inductor():
        assert graphs_for(fresh_compiler, lambda m, bag, ids, *_: m.rows(ids).sum(0, keepdim=True)) == 2


def test_ids_that_are_shared_or_refilled(fresh_compiler):
    model, buffer = Bags(FORMS["plain"]), torch.zeros(20, dtype=torch.int64)
    twin, run, offsets = dense_twin(model), compiled(model), [torch.zeros(2, dtype=torch.int64)] * 2
    with without_inductor(), torch.inference_mode():
        for count in (4, 0, 1, 7):
            ids = [buffer.random_(10)[count : 2 * count]] * 2
            close(run(ids, offsets, [None] * 2), twin(ids, offsets, [None] * 2))
    assert fresh_compiler["stats"]["unique_graphs"] == 1


def test_a_write_reaches_the_ids_through_another_input(fresh_compiler):
    model, whole = nn.EmbeddingBag(10, 4, sparse=True), torch.arange(6)

    def function(whole, ids):
        whole += 1
        return model(ids, whole.new_zeros(1))

    with without_inductor():
        close(compiled(function)(whole, whole[2:]), model.weight[3:7].mean(0, keepdim=True))


def sliced(values, counts):
    return [values[: counts[0]], values[counts[0] : counts[0] + counts[1]]]


# A Python integer is a constant until it has changed once.
CUTS = {
    "tensor": (torch.tensor, lambda values, counts: values.split(counts.tolist()), 1),
    "list": (list, torch.split, 2),
    "slices": (list, sliced, 2),
}


@pytest.mark.parametrize(("kind", "cut", "graphs"), CUTS.values(), ids=CUTS)
def test_features_cut_from_one_vector(fresh_compiler, kind, cut, graphs):
    model = Bags(FORMS["plain"])
    twin = dense_twin(model)

    def function(m, values, counts, offsets):
        return m(cut(values, counts), offsets, [None] * 2)

    for counts in [(5, 5), (4, 5), *COUNTS]:
        ids, offsets, _ = batch(counts)
        for m, run in ((model, compiled(function)), (twin, function)):
            run(m, torch.cat(ids), kind(counts), offsets).sin().sum().backward()
    same_gradients(model.bags, twin.bags)
    assert fresh_compiler["stats"]["unique_graphs"] == graphs


def test_two_dimensional_ids(fresh_compiler):
    model = nn.EmbeddingBag(10, 4, sparse=True)
    twin, run = dense_twin(model), compiled(model)
    for length in (3, 1, 5, 2):
        ids = torch.randint(10, (4, length))
        for m in (run, twin):
            m(ids).sin().sum().backward()
    same_gradients(model, twin)
    assert fresh_compiler["stats"]["unique_graphs"] == 1


NEEDING_THE_NUMBER = {
    "branch": lambda m, bag, ids, offsets, weights: bag(ids, offsets) * (2 if len(ids) > 1 else 3),
    "broadcast": lambda m, bag, ids, offsets, weights: bag(ids, offsets) + (ids + torch.ones(5)).sum(),
    "squeeze": lambda m, bag, ids, offsets, weights: bag(ids, offsets) + ids.squeeze().dim(),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("form", NEEDING_THE_NUMBER.values(), ids=NEEDING_THE_NUMBER)
def test_code_that_depends_on_the_number_is_compiled_as_before(fresh_compiler, form, fullgraph):
    with without_inductor():
        assert graphs_for(fresh_compiler, form, [(5, 5), (1, 1)], fullgraph=fullgraph) == 2


def test_after_a_graph_break(fresh_compiler):
    model = nn.EmbeddingBag(10, 4, sparse=True)

    def function(ids, offsets):
        first = model(ids, offsets)
        torch._dynamo.graph_break()
        return first + model(ids, offsets)

    with without_inductor():
        for counts in COUNTS:
            ids, offsets, _ = batch(counts)
            close(compiled(function, fullgraph=False)(ids[0], offsets[0]), 2 * model(ids[0], offsets[0]))
    assert fresh_compiler["stats"]["unique_graphs"] == 2


def test_gradients_stay_ours_when_dynamo_gives_up(fresh_compiler):
    with without_inductor(), torch._dynamo.config.patch(recompile_limit=2):
        assert graphs_for(fresh_compiler, FORMS["plain"], fullgraph=False, dynamic=False) == 2
    model = nn.EmbeddingBag(10, 4, sparse=True)
    run = sd.compile(model)
    with torch.compiler.set_stance("force_eager"):
        run(torch.tensor([[1]])).sum().backward()
    assert type(model.weight.grad) is sd.SparseTensor


@pytest.mark.parametrize("context", [without_inductor, contextlib.nullcontext])
def test_jagged_tensors(fresh_compiler, context):
    def function(bags, features):
        return torch.cat(
            [bag(ids, None, weights) for bag, (ids, weights) in zip(bags, features, strict=True)], 1
        )

    twin, run = dense_twin(model := Bags(None).bags), compiled(function)
    for counts in COUNTS:
        ids, offsets, weights = ([x.clone() for x in part] for part in batch(counts))
        features = [
            [torch.nested.nested_tensor_from_jagged(x, ends) for x in (i, w)]
            for i, ends, w in zip(ids, offsets, weights, strict=True)
        ]
        with context():
            result = run(model, features)
        expected = [
            bag(i, o[:-1], w.double()) for bag, i, o, w in zip(twin, ids, offsets, weights, strict=True)
        ]
        close(result, expected := torch.cat(expected, 1))
        for output in (result, expected):
            output.sin().sum().backward()
    same_gradients(model, twin)
    assert fresh_compiler["stats"]["unique_graphs"] == 1


def test_several_sequences_of_any_length(fresh_compiler):
    def function(table, sequences):
        return torch.cat([table(ids).sum(1) for ids in sequences], 1)

    twin, run = dense_twin(model := Bags(None).rows), compiled(function)
    for lengths in itertools.product((1, 3), repeat=4):
        sequences = [torch.randint(10, (2, n)) for n in lengths]
        with without_inductor():
            close(run(model, sequences), function(twin, sequences))
    assert fresh_compiler["stats"]["unique_graphs"] == 2
