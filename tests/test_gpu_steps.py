"""Whole training steps on the GPU's path: right, with no wait for the host, and fit for a CUDA graph."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from gpu_models import GAT, GCN, NODES, WIDTH, Tables, adjacency, gat_inputs, gcn_inputs, table_inputs
from gpu_path import aten_work, captured, launches, never_waiting
from sparse_dispatch.lowering.kernels import streams
from support import close, dense64, dense_twin, message_of, run_python, same_gradients, sparse


def widened(x):
    return dense64(x) if x.is_floating_point() else x.cpu()


def train(device, model, run, draw, steps=2):
    """Each step gets new indices, and all but the first must not wait. Returns the launches of the last."""
    twin = dense_twin(model).cpu()
    optimizers = [
        kind.Adagrad(m.parameters(), lr=0.1, initial_accumulator_value=1)
        for kind, m in ((sd.optim, model), (torch.optim, twin))
    ]

    def step(function, optimizer, inputs):
        optimizer.zero_grad()
        function(*inputs).square().sum().backward()
        optimizer.step()

    for number in range(steps):
        inputs = draw()
        with launches() as launched, never_waiting(device) if number >= steps // 2 else sd.strict():
            step(run, optimizers[0], inputs)
        step(twin, optimizers[1], [widened(x) for x in inputs])
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)
    return textwrap.fill(" ".join(launched), 100)


def test_compiled_gcn(gpu, fresh_compiler):
    model = GCN().to(gpu)
    launched = train(gpu, model, sd.compile(model, fullgraph=True), lambda: gcn_inputs(gpu))
    assert fresh_compiler["stats"]["unique_graphs"] == 1
    assert_expected_inline(
        launched,
        """copy_indices*4 schedule*2 expand_offsets update_dense""",
    )


def test_compiled_gat(gpu, fresh_compiler):
    model = GAT().to(gpu)
    launched = train(gpu, model, sd.compile(model, fullgraph=True), lambda: gat_inputs(gpu))
    assert fresh_compiler["stats"]["unique_graphs"] == 1
    assert_expected_inline(
        launched,
        """copy_indices*2 schedule*2 update_dense""",
    )


@pytest.mark.parametrize("form", [lambda a: a, torch.clone], ids=["borrowed", "owned"])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo], ids=str)
def test_an_eager_product_sorts_nothing(interpreted, short_pieces, form, layout):
    a, x = form(sd.wrap(adjacency("cpu", layout))), torch.randn(NODES, WIDTH)
    with aten_work() as (operators, reads):
        a @ x
    assert "sort" not in operators and not reads
    with launches() as launched:
        products = [a @ x for _ in range(3)]
    assert not launched or (layout == torch.sparse_coo and form is not torch.clone)
    for product in products:
        close(product, dense64(a) @ x.double())


def test_a_prepared_product_follows_borrowed_indices(gpu):
    static, x = adjacency(gpu), torch.randn(NODES, device=gpu)
    a = sd.wrap(static)
    for _ in range(4):
        static.copy_(adjacency(gpu))
        close(a @ x, dense64(static) @ dense64(x))


def test_a_prepared_product_takes_operands_of_any_alignment(gpu, short_pieces):
    a, numbers = sd.wrap(adjacency(gpu)), torch.randn(NODES * WIDTH + 4, device=gpu)
    dense = dense64(a)
    for start in (0, 0, 0, 4, 1, 1, 0):
        x = numbers[start : start + NODES * WIDTH].view(NODES, WIDTH)
        close(a @ x, dense @ dense64(x))


def test_wide_rows_do_not_spill():
    pytest.importorskip("triton")
    script = """
        import torch
        from sparse_dispatch._selfcheck import cases
        from sparse_dispatch.lowering.kernels.triton.offline import compiling_for

        with compiling_for(90, (found := []).append):
            for width in (2048, 4096, 20_000):
                cases.run(cases.Variant(cases._update_rows, torch.float32, width), torch.device("cpu"))
        print(len(found) > 6, [usage for usage in found if usage.spilled])
    """
    assert run_python(script, TRITON_INTERPRET=None).strip() == "True []"


def test_attention_does_not_wait(gpu):
    mask, x = adjacency(gpu), torch.randn(2, NODES, WIDTH, device=gpu, requires_grad=True)
    wrapped, wide = sd.wrap(mask) != 0, dense64(x).requires_grad_()
    with never_waiting(gpu):
        F.scaled_dot_product_attention(x, x, x, wrapped).square().sum().backward()
    F.scaled_dot_product_attention(wide, wide, wide, dense64(mask) != 0).square().sum().backward()
    close(x.grad, wide.grad)


def test_compiled_tables(gpu, fresh_compiler):
    model = Tables().to(gpu)
    launched = train(gpu, model, sd.compile(model, fullgraph=True), lambda: table_inputs(gpu))
    assert fresh_compiler["stats"]["unique_graphs"] == 1
    assert_expected_inline(
        launched,
        """look_up list_terms update_tables""",
    )


def test_eager_tables(gpu):
    model = sd.wrap(Tables().to(gpu))
    train(gpu, model, model, lambda: table_inputs(gpu))


@pytest.mark.parametrize(("kind", "draw"), [(GCN, gcn_inputs), (Tables, table_inputs)])
def test_nothing_is_made_on_the_default_device(gpu, monkeypatch, kind, draw):
    model, inputs = sd.wrap(kind().to(gpu)), draw(gpu)
    twin, optimizer = dense_twin(model).cpu(), sd.optim.Adam(model.parameters())
    with torch.device("meta"):
        model(*map(sd.wrap, inputs)).sum().backward()
        optimizer.step()
    twin(*map(widened, inputs)).sum().backward()
    same_gradients(model, twin)


def test_eager_gcn_on_a_native_tensor_that_is_refilled(gpu):
    model, static = GCN().to(gpu), adjacency(gpu)

    def draw():
        a, x = gcn_inputs(gpu)
        return static.copy_(a), x

    train(gpu, model, lambda a, x: model(sd.wrap(a), x), draw)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "draw"), [(GCN, gcn_inputs), (GAT, gat_inputs), (Tables, table_inputs)])
def test_reduce_overhead(fresh_compiler, monkeypatch, kind, draw):
    device = torch.device("cuda:0")
    model = kind().to(device)
    train(
        device,
        model,
        sd.compile(model, fullgraph=True, mode="reduce-overhead"),
        lambda: draw(device),
        steps=8,
    )
    assert not fresh_compiler["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    "wait",
    [lambda x: x.sum().item(), lambda x: bool(x[0]), torch.nonzero, torch.unique, lambda x: x[x > 0]],
)
def test_waits_are_noticed(gpu, wait):
    x, a = torch.ones(3, device=gpu), sd.wrap(sparse(3, 3, kind="messy_coo", density=1, device=gpu))
    with never_waiting(gpu):
        assert "synchronizing" in message_of(RuntimeError, wait, x)
        assert "synchronizing" in message_of(RuntimeError, a.coalesce)  # inside an operator of ours


def test_kernels_and_reads_are_counted(interpreted):
    x, step, a = torch.ones(3, 3), torch.zeros(()), sparse(3, 3, kind="csr")
    with aten_work() as (kernels, reads):
        x.t().unsqueeze_(0)[0].contiguous().mul_(2).sum().item()
        torch.mm(x, x, out=x.new_empty(3, 3)).tolist()
        step.add_(1).item(), a.col_indices(), x.float()
    assert (kernels, reads) == (["clone", "mul_", "sum", "mm"], ["_local_scalar_dense", "tolist"])


def test_a_replayed_gcn_follows_its_static_inputs(gpu, monkeypatch):
    model, (static, x) = GCN().to(gpu), gcn_inputs(gpu)
    twin, a, x.requires_grad = dense_twin(model).cpu(), sd.wrap(static), True

    def step():
        y = model(a, x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    step()
    results, replay = captured(gpu, step)
    static.copy_(adjacency(gpu))
    replay()
    y = twin(dense64(static), wide := dense64(x).requires_grad_())
    for result, expected in zip(results, (y, *torch.autograd.grad(y.square().sum(), wide)), strict=True):
        close(result, expected)


def test_a_replayed_step_of_tables_follows_its_static_inputs(gpu):
    model, static = sd.wrap(Tables().to(gpu)), table_inputs(gpu)
    optimizer = sd.optim.SGD(model.parameters(), lr=0.1)

    def step(model, optimizer, inputs):
        optimizer.zero_grad()
        model(*inputs).square().sum().backward()
        optimizer.step()

    step(model, optimizer, static)
    _, replay = captured(gpu, lambda: step(model, optimizer, static))
    twin = dense_twin(model).cpu()
    static[0].copy_(table_inputs(gpu)[0])
    replay()
    step(twin, torch.optim.SGD(twin.parameters(), lr=0.1), [x.cpu() for x in static])
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        close(p, q)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: sd.optim.SGD(p, momentum=0.9), "make the state anew"),
        (lambda p: sd.optim.Adagrad(p, lr_decay=0.1), "depends on the number of steps"),
        (lambda p: sd.optim.SGD(p, stochastic_rounding=True), "repeat the draws"),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_is_refused(monkeypatch, make, cause):
    p = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    p.grad = torch.ones_like(p)
    monkeypatch.setattr(streams, "is_capturing", lambda _: True)
    assert cause in message_of(RuntimeError, make([p]).step) and p.tolist() == [1] * 3


@pytest.mark.parametrize("ids", [[2, 2, 2], [2, 0, 8]], ids=str)
def test_padding_is_neither_updated_nor_stored(gpu, ids):
    model = sd.wrap(nn.Embedding(9, WIDTH, sparse=True, padding_idx=2).to(gpu))
    nn.init.ones_(model.weight)
    twin = dense_twin(model).cpu()
    for m in (model, twin):
        m(torch.tensor(ids, device=m.weight.device)).sum().backward()
    close(torch.zeros_like(model.weight).detach().add_(model.weight.grad), twin.weight.grad)
    sd.optim.SGD(model.parameters(), lr=0.5, weight_decay=1).step()
    close(model.weight, 1 - twin.weight.grad)
    assert model.weight.grad.indices().tolist() == [sorted(set(ids) - {2})]
    same_gradients(model, twin)
