import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from support import close, compiled, dense_twin, every_float, largest_allocation, message_of, same_gradients

IDS, OFFSETS = torch.tensor([3, 1, 3, 2, 2, 9, 0, 2, 3]), torch.tensor([0, 3, 3, 5, 8])


@pytest.fixture(params=["eager", "compiled"])
def prepare(request, fresh_compiler):
    return sd.wrap if request.param == "eager" else compiled


def check(prepare, model, *inputs, sparse=True, **keywords):
    twin = dense_twin(model)
    with sd.strict():
        output, expected = prepare(model)(*inputs, **keywords), twin(*inputs, **keywords)
        weight = torch.randn(expected.shape).to(output)
        output.backward(weight)
    expected.backward(weight.double())
    close(output, expected)
    same_gradients(model, twin)
    close(model.weight, twin.weight)
    assert sd.is_sparse(model.weight.grad) == sparse


class Calling(nn.Module):
    """The functional forms, on a bare parameter."""

    def __init__(self, function, rows=10):
        super().__init__()
        self.weight, self.function, self.sparse = nn.Parameter(torch.randn(rows, 6)), function, True

    def forward(self, *inputs):
        return self.function(self, *inputs)

    def look(self, ids):
        return F.embedding(ids, self.weight, sparse=self.sparse)


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": -8, "scale_grad_by_freq": True}, {"max_norm": 2.0, "norm_type": 1.5}],
    ids=str,
)
def test_embedding(prepare, options, device):
    check(
        prepare, nn.Embedding(10, 6, sparse=True, **options).to(device), IDS.view(3, 3).t().int().to(device)
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2, "max_norm": 2.0}], ids=str)
def test_bags(prepare, mode, options, device):
    model = nn.EmbeddingBag(10, 6, mode=mode, sparse=True, **options).to(device)
    check(prepare, model, IDS.to(device), OFFSETS.to(device))


def test_two_dimensional_ids_and_the_last_offset(prepare):
    check(prepare, nn.EmbeddingBag(10, 6, sparse=True, padding_idx=3), IDS.view(3, 3).int())
    closed = torch.cat([OFFSETS, torch.tensor([9])]).int()
    check(prepare, nn.EmbeddingBag(10, 6, sparse=True, include_last_offset=True), IDS.int(), closed)


def bags_by_loop(table, ids, offsets, weights, mode, padding, by_frequency):
    """Stock gets scale_grad_by_freq wrong for bags, so this oracle is written out."""
    if by_frequency:
        counts = ids[: offsets[-1]].bincount(minlength=len(table)).clamp_min(1)[:, None]
        table = table / counts + (table - table / counts).detach()
    pooled = [table[:0]]
    for begin, end in itertools.pairwise(offsets):
        kept = [k for k in range(begin, end) if ids[k] != padding]
        rows = table[ids[kept]] * weights[kept, None]
        reduce = getattr(torch, {"max": "amax"}.get(mode, mode) if kept else "sum")
        pooled.append(reduce(rows, 0, keepdim=True))
    return torch.cat(pooled)


@given(
    st.lists(st.integers(0, 4), max_size=6),
    st.integers(0, 2),
    st.sampled_from(["sum", "mean", "max"]),
    st.sampled_from([None, 1]),
    st.booleans(),
)
def test_any_bags(lengths, tail, mode, padding, by_frequency):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    ids = torch.randint(5, (sum(lengths) + tail,))
    options = {"padding_idx": padding, "scale_grad_by_freq": by_frequency, "include_last_offset": True}
    model = sd.wrap(nn.EmbeddingBag(5, 3, mode=mode, sparse=True, **options))
    weights = (torch.randn if mode == "sum" else torch.ones)(len(ids), requires_grad=True)
    table, twin = (t.detach().double().requires_grad_() for t in (model.weight, weights))
    output = model(ids, offsets, weights if mode == "sum" else None)
    expected = bags_by_loop(table, ids, offsets, twin, mode, padding, by_frequency)
    close(output, expected)
    output.sin().sum().backward()
    (expected.sin().sum() + 0 * twin.sum()).backward()
    close(model.weight.grad, table.grad)
    if mode == "sum":
        close(weights.grad, twin.grad)
    assert model.weight.grad.indices()[0].tolist() == sorted(set(ids[: offsets[-1]].tolist()) - {padding})


@pytest.mark.parametrize("padding", [None, 2])
def test_per_sample_weights(prepare, padding):
    model = nn.EmbeddingBag(10, 6, mode="sum", sparse=True, padding_idx=padding)
    twin, weights = dense_twin(model), torch.randn(9, requires_grad=True)
    weights64 = weights.detach().double().requires_grad_()
    prepare(model)(IDS, OFFSETS, weights).sin().sum().backward()
    twin(IDS, OFFSETS, weights64).sin().sum().backward()
    same_gradients(model, twin)
    close(weights.grad, weights64.grad)


def test_no_ids_and_a_single_id(prepare):
    check(prepare, nn.Embedding(10, 6, sparse=True), IDS[:0])
    check(prepare, nn.Embedding(10, 6, sparse=True), IDS[0])
    check(prepare, nn.EmbeddingBag(10, 6, sparse=True), IDS[:0], OFFSETS[:1])


@every_float
def test_a_hot_row(prepare, dtype):
    model = nn.EmbeddingBag(10, 6, mode="sum", sparse=True, dtype=dtype)
    prepare(model)(torch.full((3000, 1), 7)).sum().backward()
    assert model.weight.grad.to_dense()[7].tolist() == [torch.tensor(3000, dtype=dtype).item()] * 6


def test_a_table_used_several_times(prepare):
    def thrice(m, ids):
        bags = F.embedding_bag(ids.view(3, 3), m.weight, sparse=m.sparse)
        raw = torch.embedding(m.weight, ids.flip(0), -1, False, m.sparse)
        return (m.look(ids) + m.look(ids)) * raw + bags.sum(0)

    check(prepare, Calling(thrice), IDS)


def test_a_table_tied_to_an_output_layer(prepare):
    check(prepare, Calling(lambda m, ids: F.linear(m.look(ids).tanh(), m.weight)), IDS, sparse=False)
    check(prepare, Calling(lambda m, ids: m.look(ids) * m.weight.square().sum()), IDS, sparse=False)


def test_a_tied_table_with_padding(prepare):
    def tied(m, ids):
        bags = F.embedding_bag(ids, m.weight, OFFSETS, sparse=m.sparse, padding_idx=2)
        return (F.embedding(ids, m.weight, 3, sparse=m.sparse).sum(0) * bags) @ m.weight.t()

    check(prepare, Calling(tied), IDS, sparse=False)


def test_checkpointing(prepare):
    def region(m, ids):
        return checkpoint(lambda i: m.look(i).sin() * m.look(i // 2), ids, use_reentrant=False) + m.look(ids)

    check(prepare, Calling(region), IDS)


def test_autocast(prepare):
    model = nn.Sequential(nn.EmbeddingBag(10, 6, sparse=True), nn.Linear(6, 2))
    twin = dense_twin(model)
    with torch.autocast("cpu", torch.bfloat16):
        prepare(model)(IDS.view(3, 3)).sum().backward()
    twin(IDS.view(3, 3)).sum().backward()
    assert model[0].weight.grad.dtype == torch.float32
    close(model[0].weight.grad.bfloat16(), twin[0].weight.grad)


def test_changing_batch_sizes_with_a_gradient_in_place(fresh_compiler):
    model = nn.EmbeddingBag(10, 6, sparse=True)
    twin, run = dense_twin(model), compiled(sd.wrap(model))
    for size in (4, 7, 12, 5):
        ids, offsets = torch.randint(10, (3 * size + 1,)), torch.arange(size) * 2
        for m in (run, twin):
            m(ids, offsets).sin().sum().backward()
    same_gradients(model, twin)
    assert fresh_compiler["stats"]["unique_graphs"] == 2
    with torch.no_grad():
        close(run(ids, offsets), twin(ids, offsets))


def test_buffers_may_be_reused_after_backward(prepare):
    model = nn.EmbeddingBag(10, 6, mode="sum", sparse=True)
    twin, inputs, grad = dense_twin(model), (IDS.clone(), OFFSETS.clone(), torch.rand(9)), torch.randn(5, 6)
    twin(*inputs[:2], inputs[2].double()).backward(grad.double())
    prepare(model)(*inputs).backward(grad)
    for buffer in (*inputs, grad):
        buffer.zero_()
    same_gradients(model, twin)


def test_a_pass_that_skips_the_table_leaves_nothing_behind(prepare):
    model, x = Calling(lambda m, ids, x: m.look(ids) * x), torch.randn(6, requires_grad=True)
    twin = dense_twin(model)
    with torch._functorch.config.patch(donated_buffer=False):
        loss = prepare(model)(IDS, x).sum()
        torch.autograd.grad(loss, x, retain_graph=True)
        (grad,) = torch.autograd.grad(loss, model.weight)
    assert model.weight.grad is None
    close(grad, torch.autograd.grad(twin(IDS, x).sum(), twin.weight)[0])


@pytest.mark.parametrize("options", [{}, {"mode": "max", "max_norm": 1.0, "padding_idx": 0}], ids=str)
def test_nothing_as_large_as_the_table_is_allocated(prepare, options):
    model = nn.EmbeddingBag(500_000, 8, sparse=True, **options)
    run, optimizer = prepare(model), sd.optim.Adagrad(model.parameters())
    run(IDS, OFFSETS).sum().backward()
    with largest_allocation() as found:
        run(IDS, OFFSETS).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert 0 < found[0] < 200_000


def test_gradients_of_gradients():
    model, weights = nn.EmbeddingBag(10, 6, mode="sum", sparse=True).double(), torch.randn(9).double()
    table, bags = model.weight.detach().clone().requires_grad_(), torch.tensor([0, 0, 0, 2, 2, 3, 3, 3, 4])
    weights.requires_grad_()
    results = []
    for leaf, output in [
        (model.weight, sd.wrap(model)(IDS, OFFSETS, weights)),
        (table, table.new_zeros(5, 6).index_add(0, bags, table[IDS] * weights[:, None])),
    ]:
        first = torch.autograd.grad(output.sin().sum(), (leaf, weights), create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), (leaf, weights)))
    for actual, expected in zip(*results, strict=True):
        close(actual, expected)


def test_a_computed_table_is_a_fallback(fresh_compiler):
    model = Calling(lambda m, ids: F.embedding(ids, m.weight.tanh(), sparse=m.sparse))
    twin = dense_twin(model)
    with pytest.warns(sd.FallbackWarning, match="dense gradient for a computed table"):
        compiled(model)(IDS).sum().backward()
    twin(IDS).sum().backward()
    same_gradients(model, twin)


def test_a_bad_id_changes_nothing(prepare):
    model = nn.EmbeddingBag(10, 6, sparse=True, max_norm=0.1)
    before, run = model.weight.detach().clone(), prepare(model)
    assert_expected_inline(
        message_of(IndexError, run, IDS + 1, OFFSETS),
        """embedding_bag: id 10 (at position 5) is out of range for a table of 10 rows""",
    )
    assert "id -1 (at position 6)" in message_of(IndexError, run, IDS - 1, OFFSETS)
    assert torch.equal(model.weight, before)


def test_bad_arguments():
    bag = sd.wrap(nn.EmbeddingBag(10, 6, sparse=True))
    calls = [
        (IDS, OFFSETS.flip(0)),
        (IDS, torch.tensor([0, 5, 2])),
        (IDS, torch.tensor([0, 12])),
        (IDS.float(), OFFSETS),
        (IDS,),
        (IDS.view(3, 3), OFFSETS),
        (IDS, OFFSETS, torch.ones(9)),
    ]
    assert_expected_inline(
        "\n".join(message_of(ValueError, bag, *call) for call in calls),
        """\
embedding_bag: bag offsets must start at 0, but start at 8
embedding_bag: bag offsets must not decrease, but go from 5 to 2 at bag 1
embedding_bag: the last offset, 12, is past the 9 ids
embedding_bag: the ids must be int32 or int64, not torch.float32
embedding_bag: 1-D ids need 1-D offsets
embedding_bag: each row of 2-D ids is a bag, so there must be no offsets
embedding_bag: per_sample_weights need the mode sum, not mean""",
    )


def test_nested_ids():
    model = nn.EmbeddingBag(10, 6, sparse=True)
    check(sd.wrap, model, torch.nested.nested_tensor([IDS[:2], IDS[2:]], layout=torch.jagged))


def test_a_wrapped_table_is_still_a_parameter():
    model = nn.Sequential(nn.Embedding(10, 6, sparse=True), nn.Linear(6, 2))
    table = model[0].weight
    sd.wrap(model)
    assert model[0].weight is table and {type(p) for p in model.parameters()} == {nn.Parameter}
    assert {type(t) for t in (*model.state_dict().values(), table * 2)} == {torch.Tensor}
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        other(IDS).sum().backward()
        assert isinstance(other.half()[0].weight.grad, sd.SparseTensor)
        assert other[0].weight.grad.values().dtype == torch.float16
    sd.unwrap(model).float().zero_grad()
    model(IDS).sum().backward()
    assert type(table.grad) is torch.Tensor


def test_a_wrapped_model_under_another_backend(fresh_compiler):
    model = sd.wrap(nn.Sequential(nn.Embedding(10, 6, sparse=True), nn.Linear(6, 2)))
    twin = dense_twin(model)
    for run in (model, torch.compile(model, backend="aot_eager"), model, twin, twin, twin):
        run(IDS).sin().sum().backward()
    same_gradients(model, twin)
