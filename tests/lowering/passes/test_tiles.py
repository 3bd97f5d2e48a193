"""Networks on the edges, against eager mode in float64."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import sparse_dispatch as sd
from support import agree, close, compiled, dense_twin, same_gradients

NODES, EDGES, WIDTH = 20, 150, 16


def reduced(messages, ids, how="sum", start=None):
    index = ids[:, None].expand_as(messages)
    zeros = messages.new_zeros(NODES, messages.size(1))
    return (zeros if start is None else start).scatter_reduce(
        0, index, messages, how, include_self=start is not None
    )


class Mesh(nn.Module):
    def __init__(self, how="sum", norm=nn.LayerNorm):
        super().__init__()
        self.how, self.node = (
            how,
            nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)),
        )
        self.edge = nn.Sequential(nn.Linear(2 * WIDTH + 12, 24), nn.GELU(), nn.Linear(24, WIDTH), norm(WIDTH))

    def forward(self, x, e, edges):
        messages = self.edge(torch.cat([x[edges[0]], x[edges[1]], e], 1))
        return x + self.node(torch.cat([x, reduced(messages, edges[1], self.how)], 1))


def check(model, run=None, nodes=NODES, edges=EDGES, device="cpu"):
    twin, ids = dense_twin(model), torch.randint(nodes - 1, (2, edges))
    inputs, grad = [torch.randn(nodes, WIDTH), torch.randn(edges, 12)], torch.randn(nodes, WIDTH)
    ours, theirs = (
        [x.to(*to).requires_grad_() for x in inputs] for to in ((device, None, False, True), [torch.float64])
    )
    model.to(device).zero_grad()
    twin.cpu().zero_grad()
    actual, expected = (compiled(model) if run is None else run)(*ours, ids.to(device)), twin(*theirs, ids)
    actual.backward(grad.to(device)), expected.backward(grad.double())
    for x, oracle in zip(
        [actual, *(x.grad for x in ours)], [expected, *(x.grad for x in theirs)], strict=True
    ):
        close(x, oracle)
    same_gradients(model, twin)


@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin"])
def test_only_inputs_and_their_gradients_lie_on_the_edges(lowered, how):
    check(Mesh(how))
    # Backward takes two passes for an extreme, and keeps messages as costly as these between them.
    assert lowered.tiles and len(lowered.wide_tensors(EDGES)) == 2 + (how in ("amax", "amin"))


def test_a_golden_layer(lowered):
    i, j = torch.randint(NODES, (2, EDGES))

    def layer(x, e, weight):
        return reduced((x[j] + e @ weight).relu(), i)

    agree(
        compiled(layer), torch.randn(NODES, WIDTH), torch.randn(EDGES, 4), torch.randn(4, WIDTH), oracle=layer
    )
    assert_expected_inline(
        "\n".join(lowered.tiles),
        """\
t0 = product(x1[e], x2[0]); t1 = add(x0[j], t0); t2 = relu(t1); return sum_i(t2)
t0 = product(x0[e], x2[0]); t1 = add(x1[i], t0); t2 = relu(t1); t3 = le(t2, 0.0); t4 = where(t3, 0.0, x3[j]); t5 = product(t4, x4[0]); return outer(x0[e], t4), each(t5), sum_i(t4)""",
    )


@pytest.mark.parametrize("how", ["sum", "amax", "amin"])
@pytest.mark.parametrize("with_product", [False, True])
def test_a_scatter_into_a_tensor_that_is_not_zero(lowered, how, with_product):
    i, j = torch.randint(NODES - 1, (2, EDGES))

    def layer(x, weight):
        messages = (x[i] * x[j]).sin()
        return reduced(
            (messages @ weight).tanh() if with_product else messages * weight[0], i, how, start=x.cos()
        )

    agree(
        compiled(layer), torch.randn(NODES, WIDTH).double(), torch.randn(WIDTH, WIDTH).double(), oracle=layer
    )
    assert not lowered.wide_tensors(EDGES)


def test_several_aggregations_take_one_pass(lowered):
    i, j = torch.randint(NODES, (2, EDGES))

    def layer(x):
        m = x[i] + x[j].sin()
        return torch.stack(
            [*(reduced(m, i, how) for how in ("sum", "amax", "amin", "sum")), reduced(m * m, i)]
        )

    agree(compiled(layer), torch.randn(NODES, WIDTH), oracle=layer, grad=False)
    assert len(lowered.programs) == 1


@pytest.mark.parametrize("with_product", [False, True])
def test_equal_results_do_not_share_memory(fresh_compiler, with_product):
    (i, j), weight = torch.randint(NODES, (2, EDGES)), torch.randn(WIDTH, WIDTH)

    def layer(x):
        m = ((x[i] * x[j]) @ weight).tanh() if with_product else x[i] * x[j]
        return reduced(m, i), reduced(m, i)

    first, second = compiled(layer)(torch.randn(NODES, WIDTH))
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()


def test_the_layers_on_many_nodes_are_tiles_too(lowered, monkeypatch):
    monkeypatch.setattr("sparse_dispatch.lowering.passes.edges.forms._CACHED_BYTES", 0)
    check(Mesh())
    assert not any(str(node.target).endswith("mm.default") for node in lowered.nodes)


def test_changing_sizes_settle_after_two_compiles(fresh_compiler):
    class Sized(Mesh):
        def forward(self, x, e, edges):
            return x.index_add(0, edges[1], self.edge(torch.cat([x[edges[0]], x[edges[1]], e], 1)))

    model = Sized()
    del model.node
    run = sd.compile(model)
    for nodes, edges in ((20, 150), (31, 200), (17, 40), (50, 999)):
        check(model, run, nodes, edges)
    assert fresh_compiler["stats"]["unique_graphs"] == 2


def test_autocast(lowered):
    model, inputs = (
        Mesh(),
        (torch.randn(NODES, WIDTH), torch.randn(EDGES, 12), torch.randint(NODES, (2, EDGES))),
    )
    expected = dense_twin(model)(inputs[0].double(), inputs[1].double(), inputs[2])
    with torch.autocast("cpu"):
        actual = compiled(model)(*inputs)
    close(actual.bfloat16(), expected)
    assert lowered.tiles


@pytest.mark.parametrize(("how", "norm"), [("sum", nn.LayerNorm), ("amax", nn.Identity)])
def test_on_the_gpus_path(lowered, gpu, how, norm):
    check(Mesh(how, norm), edges=60, device=gpu)
    assert lowered.tiles


def test_explain_says_why_a_product_or_a_scatter_is_left(fresh_compiler):
    i, j = torch.randint(NODES, (2, EDGES))

    def layer(x, weight):
        return reduced(F.pad(((x[i] * x[j]) @ weight).tanh(), (0, 1)).cumsum(1), i)

    report = " ".join(str(sd.explain(layer, torch.randn(NODES, WIDTH), torch.randn(WIDTH, 300))).split())
    assert "tiles take fixed widths of up to 256" in report
    assert "its messages are stored, as they come from cumsum" in report


def test_wide_layers_on_few_nodes_are_left_to_mkl(lowered):
    edges, weight = torch.randint(1100, (2, 3000)), torch.randn(256, 256)
    compiled(lambda x: (torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) @ weight).relu())(
        torch.randn(1100, 256)
    )
    assert lowered.programs and not lowered.tiles
