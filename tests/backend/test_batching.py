"""Which lookups become one call, and that the model computes what it did."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from table_models import Mixed, converted
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from lowered import without_inductor
from sparse_dispatch._embeddings.token import MANY_TABLES
from sparse_dispatch.lowering.kernels.features import parse
from support import close, compiled, dense_twin, message_of


class Tables(nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        self.tables = nn.ModuleList(nn.Embedding(rows, 4, sparse=True, **options) for rows in (5, 9, 7))

    def rows(self, ids):
        return [table(ids[i]) for i, table in enumerate(self.tables)]

    def forward(self, ids):
        return self.function(self, ids.clone())


def same_or_no_gradients(model, twin):
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None)
        if p.grad is not None:
            close(p.grad, q.grad)


def calls_in(function, **options):
    """For each call, the pieces of its outputs. A number is a lookup, and x is a copied tensor."""
    model, ids = Tables(function, **options), torch.randint(5, (3, 6))
    twin = dense_twin(model)
    with without_inductor() as lowered, sd.strict():
        result = compiled(model)(ids)
        result.sin().sum().backward()
    (expected := twin(ids)).sin().sum().backward()
    close(result, expected)
    assert result.stride() == expected.stride()
    same_or_no_gradients(model, twin)
    plans = [parse(node.args[1]) for node in lowered.nodes if "look_up" in str(node.target)]
    return " | ".join(
        " ".join("".join("x" if n < 0 else str(n) for n in output.pieces) for output in plan.outputs)
        for plan in plans
    )


def in_place_towers(m, ids):
    return torch.cat([m.linear(table(ids[i] % 4)).relu_() for i, table in enumerate(m.tables)], 1)


def rewritten_ids(m, ids):
    first = m.tables[0](ids[0].clone())
    ids[1].fill_(2)
    return torch.cat([first, m.tables[1](ids[1]), m.tables[2](ids[2])], 1)


def chained(m, ids):
    first = m.tables[0](ids[0])
    return torch.cat([first, m.tables[1](first.argmax(1)), m.tables[2](ids[2])], 1)


def partly_without_grad(m, ids):
    with torch.no_grad():
        first = m.tables[0](ids[0])
    return torch.cat([first, m.tables[1](ids[1]), m.tables[2](ids[2])], 1)


def changed_in_place(m, ids):
    first, *rest = m.rows(ids)
    first += 1
    return torch.cat([first, *rest], 1).mul_(2)


def tied(m, ids):
    return torch.cat(m.rows(ids)) @ m.tables[0].weight.t()


CASES = {
    "cat": (lambda m, ids: torch.cat(m.rows(ids), -1), "012"),
    "cat of rows": (lambda m, ids: torch.cat(m.rows(ids)[::-1]), "210"),
    "stack": (lambda m, ids: torch.stack(m.rows(ids), dim=1), "012"),
    "stack in front": (lambda m, ids: torch.stack(m.rows(ids)), "012"),
    "stack behind": (lambda m, ids: torch.stack(m.rows(ids), 2), "0 1 2"),
    "views": (lambda m, ids: torch.cat([x[:, None].flatten(1).unsqueeze(1) for x in m.rows(ids)], 1), "012"),
    "nested": (
        lambda m, ids: torch.cat([m.linear(m.linear.bias.expand(6, 1, 4)), torch.stack(m.rows(ids), 1)], 1),
        "x012",
    ),
    "sequences": (lambda m, ids: torch.cat(m.rows(ids.view(3, 2, 3)), 2), "012"),
    "longer sequences": (lambda m, ids: torch.cat(m.rows(ids.view(3, 2, 3)), 1), "0 1 2"),
    "read twice": (lambda m, ids: torch.cat([*(x := m.rows(ids)), x[0] * x[1]], 1), "0 1 2"),
    "unused": (lambda m, ids: (x := m.rows(ids))[0] * x[1].detach(), "0 1 2"),
    "towers": (in_place_towers, "0 1 2"),
    "rewritten ids": (rewritten_ids, "0 | 0 1"),
    "chained": (chained, "0 1 | 0"),
    "no_grad": (partly_without_grad, "0 | 0 1"),
    "in place": (changed_in_place, "0 1 2"),
    "tied": (tied, "012"),
    "checkpoint": (
        lambda m, ids: checkpoint(lambda i: torch.cat(m.rows(i), 1), ids, use_reentrant=False),
        "012",
    ),
}


@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_what_is_batched(function, expected):
    assert calls_in(function) == expected


def test_a_lookup_that_limits_norms_stays_where_it_is():
    assert calls_in(CASES["cat"][0], max_norm=1.0) == "0 | 0 | 0"


def train_mixed(device, prepare, steps=3):
    model = Mixed().to(device)
    twin, run = dense_twin(model).cpu(), prepare(model)
    options = {"lr": 0.1, "initial_accumulator_value": 1}
    ours, theirs = (
        sd.optim.Adagrad(model.parameters(), **options),
        torch.optim.Adagrad(twin.parameters(), **options),
    )
    for _ in range(steps):
        batch = model.batch(5)
        result, expected = run(*converted(batch, device)), twin(*converted(batch, dtype=torch.float64))
        close(result, expected)
        for optimizer, output in ((ours, result), (theirs, expected)):
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()
    same_or_no_gradients(model, twin)
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)
    with torch.inference_mode():
        close(run(*converted(batch, device)), twin(*converted(batch, dtype=torch.float64)))


def test_unlike_tables(fresh_compiler):
    train_mixed("cpu", compiled)
    assert fresh_compiler["stats"]["unique_graphs"] == 2


def test_unlike_tables_on_a_gpu(gpu):
    with without_inductor() as lowered:
        train_mixed(gpu, compiled)
    ours = [str(node.target).split(".")[1] for node in lowered.nodes if "sparse_dispatch" in str(node.target)]
    assert ours == ["look_up", "deposit_gradients", "look_up"]
    assert [node.args[2] for node in lowered.nodes if "look_up" in str(node.target)] == [True, False]


def test_learned_weights_and_tables_of_two_dtypes():
    tables = [nn.Parameter(torch.randn(6, 3, dtype=dtype)) for dtype in [torch.float32, torch.float64] * 2]
    ids, weights = torch.randint(6, (4, 2)), torch.randn(4, 2, requires_grad=True)

    def function(weights, *tables, sparse=True):
        options = {"mode": "sum", "sparse": sparse, "padding_idx": 1}
        return torch.cat(
            [F.embedding_bag(ids, t, per_sample_weights=weights.to(t), **options) for t in tables], 1
        )

    twins = [x.detach().double().requires_grad_() for x in (weights, *tables)]
    with without_inductor() as lowered:
        compiled(function)(weights, *tables).sin().sum().backward()
    function(*twins, sparse=False).sin().sum().backward()
    for x, twin in zip((weights, *tables), twins, strict=True):
        close(x.grad.float(), twin.grad)
    assert sum("look_up" in str(node.target) for node in lowered.nodes) == 2


def test_a_bad_id_names_its_table():
    with without_inductor():
        message = message_of(
            IndexError, compiled(Tables(CASES["cat"][0])), torch.tensor([[0, 1], [8, 3], [2, 7]])
        )
    assert_expected_inline(
        message, """embedding: id 7 (at position 1) is out of range for a table of 7 rows"""
    )


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(5 + n, 4, mode="sum", sparse=True) for n in range(MANY_TABLES)
        )

    def forward(self, ids):
        return torch.stack([bag(ids[i]) for i, bag in enumerate(self.bags)], 1).sin().sum()


def penalised(model, run, ids):
    (model.bags[0].weight.square().sum() + run(ids) + model.bags[1].weight.square().sum()).backward()


def hooked(model, run, ids):
    model.bags[0].weight.register_hook(lambda grad: grad * 2)
    model.bags[1].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad * 3))
    run(ids).backward()


def asked_for(model, run, ids):
    (grad,) = torch.autograd.grad(run(ids), [model.bags[0].weight])
    assert all(p.grad is None for p in model.parameters())
    model.bags[0].weight.grad = grad


PASSES = {
    "one": lambda model, run, ids: run(ids).backward(),
    "two calls": lambda model, run, ids: (run(ids) + run(ids.flip(0)) + model(ids)).backward(),
    "two passes": lambda model, run, ids: [run(x).backward() for x in (ids, ids.flip(0))],
    "some inputs": lambda model, run, ids: run(ids).backward(inputs=[model.bags[2].weight]),
    "a penalty": penalised,
    "hooks": hooked,
    "autograd.grad": asked_for,
}


def test_gradients_that_are_stored_without_autograd():
    model, ids = Many(), torch.randint(5, (MANY_TABLES, 6, 2))
    twin, run = dense_twin(model), compiled(model)
    for name, differentiate in PASSES.items():
        with without_inductor():
            for m, call in ((model, run), (twin, twin)):
                m.zero_grad()
                differentiate(m, call, ids)
        same_or_no_gradients(model, twin)
        dense = [i for i, p in enumerate(model.parameters()) if p.grad is not None and not p.grad.is_sparse]
        assert dense == ([0, 1] if name == "a penalty" else []), name
        if name == "one":
            assert model.bags[0].weight.grad._contents.stored_in is not None


def train_on_unread_gradients(device):
    twin = dense_twin(model := Many())
    run = compiled(model.to(device))
    optimizers = [
        library.Adagrad([{"params": ps[:0:-1]}, {"params": ps[:1]}], lr=0.1, initial_accumulator_value=1)
        for library, ps in ((sd.optim, list(model.parameters())), (torch.optim, list(twin.parameters())))
    ]
    for step in range(4):
        ids = torch.randint(5, (MANY_TABLES, 6, 2))
        for m, call, optimizer in zip((model, twin), (run, twin), optimizers, strict=True):
            optimizer.zero_grad()
            with without_inductor():
                call(ids.to(m.bags[0].weight.device)).backward()
            if step == 2:
                m.bags[3].weight.grad.mul_(2)
            optimizer.step()
    assert not any("_contents" in vars(p.grad) for p in model.parameters())
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)
        assert optimizers[0].state[p]["step"] == 4


def test_steps_on_unread_gradients():
    train_on_unread_gradients("cpu")


def test_steps_on_unread_gradients_on_a_gpu(gpu):
    train_on_unread_gradients(gpu)
