import copy
import io

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from support import close, compiled, dense64, dense_twin, every_kind, message_of, sparse, stored_mask

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Adam", {"weight_decay": 0.1, "eps": 1e-3}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.6)}),
    ("AdamW", {"weight_decay": 0.1}),
]
every_setting = pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)


def network(dtype=torch.float64):
    return nn.Sequential(nn.EmbeddingBag(30, 7, sparse=True), nn.Linear(7, 3)).to(dtype)


def step(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids).sin().sum().backward()
    optimizer.step()


def step_on_touched_rows(twin, optimizer, ids):
    """The oracle: the stock step on a dense gradient, undone in the rows that were not looked up."""
    table = twin[0].weight
    untouched = ids.flatten().bincount(minlength=len(table)) == 0
    before = {"": table.detach().clone(), **copy.deepcopy(optimizer.state[table])}
    step(twin, optimizer, ids)
    for key, x in {"": table.detach(), **optimizer.state[table]}.items():
        if key != "step":
            x[untouched] = before[key][untouched] if key in before else 0


def same_parameters(model, twin):
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)


@every_setting
@pytest.mark.parametrize("route", ["wrapped", "native", "looked at"])
def test_against_the_twin(name, options, route, device):
    model = network().to(device)
    twin = dense_twin(model)
    if route != "native":
        sd.wrap(model)
    if route == "looked at":
        model[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.values() is None or None)

    def groups(m):
        return [{"params": m[0].parameters()}, {"params": m[1].parameters(), "lr": 0.01}]

    ours = getattr(sd.optim, name)(groups(model), lr=0.1, **options)
    stock = getattr(torch.optim, name)(groups(twin), lr=0.1, **options)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.8) for o in (ours, stock)]
    for ids in torch.randint(30, (5, 4, 3), device=device):
        step(model, ours, ids)
        step_on_touched_rows(twin, stock, ids)
        for schedule in schedules:
            schedule.step()
    same_parameters(model, twin)


@every_setting
def test_state_dicts_pass_both_ways(name, options):
    model = sd.wrap(network())
    twin = dense_twin(model)
    for ids in torch.randint(30, (3, 2, 4, 3)):
        ours, stock = (
            getattr(o, name)(m.parameters(), lr=0.1, **options)
            for o, m in [(sd.optim, model), (torch.optim, twin)]
        )
        for optimizer, saved in zip((stock, ours), getattr(model, "saved", ()), strict=False):
            optimizer.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
        for batch in ids:
            step(model, ours, batch)
            step_on_touched_rows(twin, stock, batch)
        files = io.BytesIO(), io.BytesIO()
        for optimizer, file in zip((ours, stock), files, strict=True):
            torch.save(optimizer.state_dict(), file)
        model.saved = [file.getvalue() for file in files]
    same_parameters(model, twin)


def test_state_passes_to_and_from_stock_sparse_adam():
    stock = nn.Embedding(30, 7, sparse=True).double()
    model, batches = sd.wrap(copy.deepcopy(stock)), torch.randint(30, (3, 9))
    reference, saved = torch.optim.SparseAdam(stock.parameters(), eps=1e-30), None
    for kind, ids in zip(
        (torch.optim.SparseAdam, sd.optim.SparseAdam, torch.optim.SparseAdam), batches, strict=True
    ):
        optimizer = kind(model.parameters(), eps=1e-30)
        if saved:
            optimizer.load_state_dict(saved)
        step(model, optimizer, ids)
        step(stock, reference, ids)
        saved = optimizer.state_dict()
    torch.testing.assert_close(
        model.weight, stock.weight, rtol=0, atol=1e-7
    )  # a stock step tensor is float32


def test_rowwise_adagrad(fresh_compiler):
    model = network()
    twin, run = dense_twin(model), compiled(model)
    optimizer, sums = sd.optim.RowwiseAdagrad(model.parameters(), lr=0.1), [0, 0, 0]
    for ids in torch.randint(30, (4, 4, 3)):
        step(run, optimizer, ids)
        gradients = torch.autograd.grad(twin(ids).sin().sum(), list(twin.parameters()))
        for i, (p, g) in enumerate(zip(twin.parameters(), gradients, strict=True)):
            sums[i] += g.square().mean(1, keepdim=True) if g.dim() == 2 else g.square()
            p.data -= 0.1 * g / (sums[i].sqrt() + 1e-10)
    same_parameters(model, twin)
    close(optimizer.state[model[0].weight]["sum"], sums[0][:, 0])


@pytest.mark.parametrize("count", [1, 9])
def test_many_tables_and_long_rows(count):
    tables = sd.wrap(nn.ModuleList(nn.Embedding(3000, 16, sparse=True) for _ in range(count)))
    twins = dense_twin(tables)
    ids, grad = (torch.rand(count, 20_000) ** 6 * 3000).long(), torch.randn(20_000, 16)
    for kind, models in [(sd.optim.SGD, tables), (torch.optim.SGD, twins)]:
        for model, batch in zip(models, ids, strict=True):
            model(batch).backward(grad.to(model.weight.dtype))
        kind(models.parameters(), lr=0.1, momentum=0.5).step()
    same_parameters(tables, twins)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "AdamW"])
def test_odd_dense_parameters(name):
    values = [
        torch.randn(()),
        torch.randn(0, 3),
        torch.randn(10_001),
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(3, 2, dtype=torch.complex64),
    ]
    results = []
    for kind in (getattr(sd.optim, name), getattr(torch.optim, name)):
        parameters = [nn.Parameter(x.clone()) for x in values]
        optimizer = kind(parameters, lr=torch.tensor(0.1), weight_decay=0.1)

        def closure(optimizer=optimizer, parameters=parameters):
            optimizer.zero_grad()
            (loss := sum(p.sin().abs().sum() for p in parameters)).backward()
            return loss

        results.append([*(optimizer.step(closure) for _ in range(2)), *parameters])
    torch.testing.assert_close(*results)


@every_kind
@pytest.mark.parametrize(
    ("kind_of_optimizer", "wrap"),
    [
        (sd.optim.Adam, sd.wrap),
        (sd.optim.Adam, lambda m: m),
        (torch.optim.Adam, sd.wrap),
        (torch.optim.Adagrad, sd.wrap),
    ],
)
def test_sparse_parameters(kind, kind_of_optimizer, wrap):
    weight, x = sparse(5, 6, kind=kind, dtype=torch.float64), torch.randn(6, 3).double()
    (p,), q = wrap(nn.ParameterList([weight.clone()])), nn.Parameter(dense64(weight))
    with sd.strict():
        ours, stock = (
            kind_of_optimizer([p], lr=0.1),
            getattr(torch.optim, kind_of_optimizer.__name__)([q], lr=0.1),
        )
        for _ in range(3):
            for optimizer, a in [(ours, sd.wrap(p)), (stock, q * stored_mask(weight))]:
                optimizer.zero_grad()
                (a @ x).sin().sum().backward()
                optimizer.step()
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert p.layout == weight.layout
    close(p, q)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["Adagrad", "RowwiseAdagrad", "Adam"])
def test_half_precision_keeps_float32_state(dtype, name):
    model = sd.wrap(nn.Embedding(30, 7, sparse=True, dtype=dtype))
    twin, grad = copy.deepcopy(model).double(), (torch.randn(4, 7) * 1e-4).to(dtype)
    grad[0] = 0
    for m in (twin, model):
        optimizer = getattr(sd.optim, name)(m.parameters(), lr=0.1)
        m(torch.tensor([0, 5, 5, 9])).backward(grad.to(m.weight.dtype))
        optimizer.step()
    close(model.weight, twin.weight, dtype)
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
    assert {x.dtype for x in saved["state"][0].values()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_stochastic_rounding_keeps_small_steps(dtype):
    def trained(stochastic):
        torch.manual_seed(1)
        model = sd.wrap(nn.Embedding.from_pretrained(torch.ones(101, 23, dtype=dtype), False, sparse=True))
        optimizer = sd.optim.SGD(model.parameters(), lr=1e-4, stochastic_rounding=stochastic)
        model(torch.arange(100)).sum().backward()
        for _ in range(200):
            optimizer.step()
        return model.weight.detach().double()

    assert (trained(False) == 1).all() and torch.equal(weight := trained(True), trained(True))
    assert abs(weight[:100].mean() - 0.98) < 1e-3 and (weight[100] == 1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_grad_scaler(dtype):
    model = sd.wrap(network(dtype))
    twin, ids, scaler = dense_twin(model), torch.randint(30, (4, 3)), torch.amp.GradScaler("cpu", 512.0)
    optimizer = sd.optim.SGD(model.parameters(), lr=0.1)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model(ids).float().sin().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), ids)
    assert scaler.get_scale() == 256
    same_parameters(model, twin)
    close(model[0].weight.grad, twin[0].weight.grad)


def test_a_bad_gradient_changes_nothing():
    good, bad = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(4, 2))
    good.grad, bad.grad = torch.ones(3), torch.sparse_coo_tensor([[1, 4]], torch.ones(2, 2), (4, 2))
    optimizer = sd.optim.Adam([good, bad])
    assert_expected_inline(
        message_of(IndexError, optimizer.step),
        """dimension 0 index 4 (entry 1) is out of range for a dimension of size 4""",
    )
    assert (good == 1).all() and (bad == 1).all() and not optimizer.state


def test_bad_options_and_state():
    p = nn.Parameter(torch.ones(4, 2))
    optimizer = sd.optim.RowwiseAdagrad([p], lr=0.5)
    messages = [
        message_of(ValueError, sd.optim.SGD, [p], lr=-1),
        message_of(NotImplementedError, sd.optim.Adam, [p], differentiable=True),
        message_of(ValueError, optimizer.load_state_dict, torch.optim.Adagrad([p]).state_dict()),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
Invalid learning rate: -1
Adam: differentiable=True is not supported
RowwiseAdagrad: the state 'sum' has shape (4, 2), but a parameter of shape (4, 2) needs (4,)""",
    )
    assert optimizer.param_groups[0]["lr"] == 0.5 and optimizer.state[p]["sum"].shape == (4,)
