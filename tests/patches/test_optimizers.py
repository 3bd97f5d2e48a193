import copy

import pytest
import torch
from torch import nn, optim

import sparse_dispatch as sd
from support import close, dense_twin, largest_allocation, run_python


def train(model, optimizer, batches, closure=False):
    for ids in batches:

        def loss(ids=ids):
            optimizer.zero_grad()
            (value := model(ids).sin().sum()).backward()
            return value

        optimizer.step(loss) if closure else (loss(), optimizer.step())


SETTINGS = [
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1, "foreach": True}),
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, {"fused": True}),
    (optim.Adagrad, {"lr_decay": 0.1, "maximize": True}),
    (optim.Adagrad, {"weight_decay": 0.1}),
    (optim.Adam, {"amsgrad": True, "foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.LBFGS, {"max_iter": 2}),
    *[(kind, {}) for kind in (optim.Adadelta, optim.Adafactor, optim.Adamax, optim.ASGD, optim.NAdam)],
    *[(kind, {}) for kind in (optim.RAdam, optim.RMSprop, optim.Rprop)],
]


@pytest.mark.parametrize(("kind", "options"), SETTINGS, ids=lambda x: getattr(x, "__name__", str(x)))
@pytest.mark.parametrize("closure", [False, True])
def test_the_dense_result(kind, options, closure):
    model = sd.wrap(nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2)).double())
    twin, batches = dense_twin(model), torch.randint(20, (4, 9))
    for m in (model, twin):
        optimizer = kind(m.parameters(), lr=0.05, **options)
        with sd.strict():
            train(m, optimizer, batches[:2], closure or kind is optim.LBFGS)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            train(m, optimizer, batches[2:], closure or kind is optim.LBFGS)
        assert {id(p) for p in optimizer.state} <= {id(p) for p in m.parameters()}
    assert sd.is_sparse(model[0].weight.grad)
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)


def test_sparse_adam_does_what_it_always_did():
    stock = nn.Embedding(20, 4, sparse=True).double()
    model, batches = sd.wrap(copy.deepcopy(stock)), torch.randint(20, (4, 9))
    for m in (model, stock):
        train(m, optim.SparseAdam(m.parameters(), lr=0.05), batches)
    close(model.weight, stock.weight)
    with pytest.raises(RuntimeError, match="does not support sparse"):
        optim.Adam(stock.parameters()).step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("kind", "options"), [(optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {})])
def test_sgd_and_adagrad_stay_sparse(kind, options, dtype):
    model = sd.wrap(nn.Embedding(500_000, 4, sparse=True, dtype=dtype))
    optimizer = kind(model.parameters(), **options)
    with largest_allocation() as found:
        train(model, optimizer, torch.randint(20, (5, 9)))
    assert found[0] < 200_000 and model.weight.isfinite().all()


def test_a_step_counts_as_a_write_and_keeps_a_subclass_s_attributes():
    class Counting(optim.Adam):
        steps = 0

        def step(self):
            self.steps += 1
            super().step()

    model = sd.wrap(nn.Embedding(20, 4, sparse=True))
    optimizer, version = Counting(model.parameters()), model.weight._version
    schedule = optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, torch.randint(20, (3, 9)))
    schedule.step()
    assert optimizer.steps == optimizer.state[model.weight]["step"] == 3 and model.weight._version > version


def test_a_parameter_that_was_wrapped_by_itself():
    script = """
        import torch, sparse_dispatch as sd
        p = torch.nn.Parameter(sd.wrap(torch.eye(2).to_sparse_csr()))
        optimizer = torch.optim.Adam([p], lr=0.25)
        p.sum().backward()
        optimizer.step()
        print(p.to_dense().round(decimals=4).tolist())
    """
    assert run_python(script) == "[[0.75, 0.0], [0.0, 0.75]]\n"


def sparse_model():
    model = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 4)).double()
    model[1].weight = nn.Parameter(model[1].weight.detach().to_sparse_csr())
    return sd.wrap(model)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.Adafactor, optim.Adagrad])
def test_the_user_s_code_sees_the_real_optimizer_in_stock_order(kind):
    model, seen = sparse_model(), []
    parameters = list(model.parameters())

    def note(when, given):
        assert given is optimizer
        assert list(map(id, given.param_groups[0]["params"])) == list(map(id, parameters))
        seen.append((when, type(parameters[0].grad).__name__))

    class Own(kind):
        def step(self, closure):
            note("subclass", self)
            return super().step(closure)

    def closure():
        note("closure", optimizer)
        model(torch.tensor([1, 2])).sum().backward()
        return 7

    optimizer = Own(parameters, lr=0.1)
    with optimizer.register_step_pre_hook(lambda o, *_: note("pre", o)):
        optimizer.register_step_post_hook(lambda o, *_: note("post", o))
        assert optimizer.step(closure) == 7
    assert list(dict.fromkeys(seen)) == [  # torch runs the hooks for each class that has had an instance
        ("pre", "NoneType"),
        ("subclass", "NoneType"),
        ("closure", "NoneType"),
        ("post", "SparseTensor"),
    ]


def test_a_hook_warms_the_rate_up():
    model = sd.wrap(nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True))
    optimizer = optim.Adam(model.parameters(), lr=1.0)
    optimizer.register_step_pre_hook(lambda o, *_: o.param_groups[0].update(lr=0.001))
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    close(model.weight, torch.tensor([[0], [-0.001], [0]]))


def test_a_step_that_raises_puts_everything_back():
    model = sparse_model()
    optimizer = optim.SparseAdam(parameters := list(model.parameters()))
    model(torch.tensor([1, 2])).sum().backward()
    gradients = [p.grad for p in parameters]
    with pytest.raises(RuntimeError, match="does not support dense"):
        optimizer.step()
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, parameters))
    assert all(p.grad is grad for p, grad in zip(parameters, gradients, strict=True))
    assert set(map(id, optimizer.state)) <= set(map(id, parameters))


def test_optimizers_from_before_the_first_wrap():
    script = """
        import sys, torch, sparse_dispatch as sd
        class Mine(torch.optim.Adam): pass
        model = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
        step = Mine(model.parameters(), lr=0.25).step
        sd.wrap(model)
        step(lambda: model(torch.tensor([1])).sum().backward())
        hooks = sys.modules["torch.optim.optimizer"]
        print(model.weight.round(decimals=4).tolist(), len(hooks._global_optimizer_pre_hooks))
    """
    assert run_python(script) == "[[0.0], [-0.25]] 0\n"


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD, optim.Muon])
def test_compiled_steps(kind, fresh_compiler):
    model, graphs = sd.wrap(nn.Embedding(20, 4, sparse=True).double()), []
    dense, twin, batches = dense_twin(model), dense_twin(model), torch.randint(20, (3, 9))
    train(twin, kind(twin.parameters(), lr=0.05), batches)
    for m in (dense, model):
        optimizer = kind(m.parameters(), lr=0.05)
        optimizer.step = torch.compile(optimizer.step, backend=lambda g, _: graphs.append(g) or g)
        train(m, optimizer, batches)
        assert len(graphs) == 1  # of the dense step
    close(model.weight, twin.weight)
