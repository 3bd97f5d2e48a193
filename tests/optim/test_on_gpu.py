"""Steps on the GPU's path: few launches, no wait for the host, and fit for a CUDA graph."""

import copy

import pytest
import torch
from torch import nn

import sparse_dispatch as sd
from gpu_path import captured, launches, never_waiting
from sparse_dispatch.lowering.kernels import streams
from support import close, dense64, dense_twin, message_of

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # of the interpreter

SETTINGS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "RowwiseAdagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "AdamW": {"amsgrad": True, "maximize": True, "eps": 1e-3},
}


def on_cpu(function):
    """The CPU's kernels are held to the stock optimizers elsewhere."""
    from sparse_dispatch.lowering.kernels.select import on_cpu_use

    with on_cpu_use("cpu"):
        return function()


@pytest.mark.parametrize("name", SETTINGS)
def test_dense_parameters_share_launches(gpu, name):
    shapes = [(3, 5), (), (8192 + 513,), (35, 17), (5, 131), (0, 3), (2, 3, 2, 2)]
    values = [torch.randn(shape) for shape in shapes]
    values[-1] = values[-1].to(memory_format=torch.channels_last)
    ours, wide = ([nn.Parameter(x.to(to, copy=True)) for x in values] for to in (gpu, torch.float64))
    optimizer, reference = (
        getattr(sd.optim, name)(p, 0.1, weight_decay=0.1, **SETTINGS[name]) for p in (ours, wide)
    )
    for step in range(3):
        for p, q in zip(ours, wide, strict=True):
            q.grad = torch.randn_like(q)
            p.grad = q.grad.to(p)
        if step == 0:  # so that the counts of steps differ
            ours[0].grad = wide[0].grad = None
        with launches() as launched, never_waiting(gpu):
            optimizer.step()
        on_cpu(reference.step)
    # The late parameter has a launch of its own, and so have narrow rows, wide rows and rows that are copied.
    assert launched == ["update_dense*5" if name == "RowwiseAdagrad" else "update_dense*2"]
    for p, q in zip(ours, wide, strict=True):
        close(p, q)


@pytest.mark.parametrize(("count", "expected"), [(100, "update_dense"), (170, "update_dense*2")])
def test_more_parameters_than_a_launch_takes(gpu, count, expected):
    parameters = [nn.Parameter(torch.zeros(1 + i % 3, device=gpu)) for i in range(count)]
    for i, p in enumerate(parameters):
        p.grad = torch.full_like(p, i)
    with launches() as launched:
        sd.optim.SGD(parameters, lr=1).step()
    assert launched == [expected] and all(p.tolist() == [-i] * len(p) for i, p in enumerate(parameters))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.pruned = nn.EmbeddingBag(6, 4, sparse=True, padding_idx=2), nn.Linear(4, 3)
        self.pruned.weight = nn.Parameter(self.pruned.weight.detach().tril().to_sparse_csr())

    def forward(self, ids):
        return self.pruned(self.table(ids)).sin().sum()


def usual_step(model, optimizer, scaler, batches, factor, clip):
    optimizer.zero_grad()
    for ids in batches:
        scaler.scale(model(ids) * factor).backward()
    if clip:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(model.parameters(), 1.5)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("replays", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize(
    ("name", "clip"), [("AdamW", True), ("AdamW", False), ("SGD", False), ("RowwiseAdagrad", True)]
)
def test_a_usual_step(gpu, name, clip, replays):
    """With micro-batches, GradScaler, clipping and a schedule. Two steps overflow, and must not count."""
    model = sd.wrap(Model())
    twin, model = copy.deepcopy(model).double(), model.to(gpu)
    lr, factor, batches = (
        torch.ones(1, device=gpu),
        torch.ones(1, device=gpu),
        torch.zeros(3, 2, 3).long().to(gpu),
    )
    options = SETTINGS[name] | ({"capturable": True} if name == "AdamW" else {})
    optimizer = getattr(sd.optim, name)(model.parameters(), lr, **options)
    reference = getattr(sd.optim, name)(twin.parameters(), 1.0, **SETTINGS[name])
    scaler, replay = torch.amp.GradScaler(gpu.type, 64.0), None

    def step():
        usual_step(model, optimizer, scaler, batches, factor, clip)

    def reference_step():
        reference.param_groups[0]["lr"] = lr.item()
        usual_step(twin, reference, torch.amp.GradScaler(enabled=False), batches.cpu(), 1, clip)

    for number, overflows in enumerate([True, False, True, False]):
        lr.fill_(0.5 / (number + 1)), factor.fill_(torch.inf if overflows else 1), batches.random_(6)
        if replay:
            replay()
        elif replays and number:
            _, replay = captured(gpu, step)
            if gpu.type == "cuda":  # where a capture runs nothing
                replay()
        else:
            with never_waiting(gpu) if number else sd.strict():
                step()
        if not overflows:
            on_cpu(reference_step)
    assert scaler.get_scale() == 16
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, dense64(q))
        assert optimizer.state[p].get("step", 2) == 2
        if not replays:
            close(p.grad, on_cpu(lambda q=q: dense64(q.grad)))


def test_a_capturable_state_passes_to_and_from_the_twin(gpu):
    p, q = (nn.Parameter(torch.ones(3, device=gpu)) for _ in range(2))
    p.grad = q.grad = torch.arange(3.0, device=gpu)
    reference, saved = torch.optim.Adam([q], 0.1), None
    for kind in (sd.optim.Adam, torch.optim.Adam, sd.optim.Adam):
        optimizer = kind([p], 0.1)
        if saved:
            optimizer.load_state_dict(saved)
        optimizer.param_groups[0]["capturable"] = kind is sd.optim.Adam or gpu.type == "cuda"
        optimizer.step(), reference.step()
        saved = copy.deepcopy(optimizer.state_dict())
    torch.testing.assert_close((p, saved["state"][0]), (q, reference.state[q]), check_device=False)


def test_a_skipped_first_step_leaves_momentum_undamped(gpu):
    p = nn.Parameter(torch.zeros(2, device=gpu))
    optimizer, scaler = sd.optim.SGD([p], 1, momentum=0.5, dampening=0.5), torch.amp.GradScaler(gpu.type, 4.0)
    for factor in (torch.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(p.sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
    assert p.tolist() == [-2, -2]


def test_a_prepared_adam_that_is_not_capturable_is_refused(gpu, monkeypatch):
    p = nn.Parameter(torch.ones(3, device=gpu))
    p.grad, optimizer = torch.ones_like(p), sd.optim.Adam([p])
    optimizer.step()
    monkeypatch.setattr(streams, "is_capturing", lambda _: True)
    assert "pass capturable=True" in message_of(RuntimeError, optimizer.step)


@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_a_clipped_gradient_stores_only_its_rows(gpu, order):
    model = sd.wrap(nn.Embedding(9, 4, sparse=True, padding_idx=2).to(gpu))
    twin, ids, norms = dense_twin(model).cpu(), torch.tensor([[7, 2, 7], [1, 7, 2]]), []
    for m, batches in ((model, ids.to(gpu)), (twin, ids)):
        with never_waiting(gpu) if m is model else sd.strict():
            for batch in batches:
                m(batch).square().sum().backward()
            m.weight.grad.div_(2)
            norms.append(nn.utils.clip_grad_norm_(m.parameters(), 0.1, order))
            torch.optim.SGD(m.parameters(), 1).step()
    close(*norms), close(model.weight, twin.weight), close(model.weight.grad, twin.weight.grad)
    assert model.weight.grad.indices().tolist() == [[1, 7]]
    model(ids[0].to(gpu)).sum().backward()
    model.weight.grad = None
    model(ids[0, :0].to(gpu)).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1, order) == 0


def test_a_pattern_that_is_rewritten_between_micro_batches(interpreted):
    p, x = sd.wrap(nn.ParameterList([torch.eye(2).to_sparse_csr()]))[0], torch.ones(2, 1)
    (p @ x).sum().backward()
    p.col_indices().copy_(torch.tensor([1, 0]))
    (p @ x).sum().backward()
    close(p.grad, torch.ones(2, 2))
    p.grad = None
    (p @ x).sum().backward()
    p.col_indices().numpy()[:] = [0, 1]
    assert "indices were rewritten" in message_of(RuntimeError, (p @ x).sum().backward)
