import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_dispatch as sd
from lowered import without_inductor
from sparse_dispatch._backend import inductor


@pytest.fixture
def lowered():
    with without_inductor() as found:
        yield found


@pytest.fixture
def pyg():
    return pytest.importorskip("torch_geometric.nn")


def same_as_eager(f, *calls, compiled=None):
    compiled = torch.compile(f, backend="sparse_dispatch") if compiled is None else compiled
    for args in calls:
        results = [call(*args) for call in (compiled, f)]
        torch.testing.assert_close(*results)
        leaves = [x for x in args if x.requires_grad] + list(
            f.parameters() if isinstance(f, nn.Module) else ()
        )
        if leaves:
            gradients = [torch.autograd.grad(y.square().sum(), leaves, allow_unused=True) for y in results]
            torch.testing.assert_close(*gradients)


def batch_of(nodes, graphs):
    x = torch.randn(nodes, 8, dtype=torch.float64, requires_grad=True)
    return x, torch.randint(nodes, (2, 3 * nodes + 1)), torch.arange(nodes) * graphs // nodes


def pooled(pyg, layer):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.out = layer, nn.Linear(8, 1)

        def forward(self, x, edge_index, batch):
            return self.out(pyg.global_mean_pool(self.layer(x, edge_index).relu(), batch)).squeeze(-1)

    return Pooled().double()


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv"])
def test_a_pooled_model_is_one_graph_and_settles(layer, pyg, lowered, fresh_compiler):
    sizes = [(20, 3), (31, 5), (17, 1), (40, 2)]
    same_as_eager(pooled(pyg, getattr(pyg, layer)(8, 8)), *(batch_of(*size) for size in sizes))
    assert fresh_compiler["stats"]["unique_graphs"] == 2
    assert lowered.programs


def test_a_pooled_model_through_inductor(pyg, fresh_compiler):
    model = pooled(pyg, pyg.GINConv(nn.Linear(8, 8)))
    same_as_eager(model, batch_of(20, 3), batch_of(31, 1), compiled=sd.compile(model, dynamic=True))
    assert fresh_compiler["stats"]["unique_graphs"] == 1


def test_a_checkpointed_layer_is_fused(pyg, lowered):
    layer = pyg.GATConv(8, 8).double()
    same_as_eager(lambda x, edges: checkpoint(layer, x, edges, use_reentrant=False), batch_of(20, 1)[:2])
    assert any("peak(" in program for program in lowered.programs)


def test_layers_that_cannot_be_captured_break_instead(pyg, lowered):
    x, edges, _ = batch_of(20, 1)
    same_as_eager(pyg.RGCNConv(8, 8, 2).double(), (x, edges, edges[0] % 2))
    hgt = pyg.HGTConv(8, 8, (["a"], [("a", "to", "a")]), heads=2).double()
    same_as_eager(lambda x, edges: hgt({"a": x}, {("a", "to", "a"): edges})["a"], (x, edges))


def branches(x, ids):
    return x * 2 if ids.max().item() > 1 else x + 1


def prints(x, ids):
    picked = x[ids > 0]
    print(f"{len(picked)} of {ids.sum().item()}")
    return picked.sum(0)


def loops(x, ids):
    for _ in range(int(ids.max())):
        x = x.sin()
    return x


UNCAPTURED = {
    "branch": branches,
    "print": prints,
    "loop": loops,
    "float": lambda x, ids: x * x.detach().max().item(),
    "arithmetic": lambda x, ids: x * (-ids.sum().item() // 7),
    "list": lambda x, ids: x * sum(ids.repeat(10).tolist()),
    "squeeze": lambda x, ids: x[ids > 0].squeeze(),
    "broadcast": lambda x, ids: x[ids > 0] + x,
}


@pytest.mark.parametrize("name", UNCAPTURED)
def test_what_a_graph_could_get_wrong_breaks_it(name, lowered, fresh_compiler):
    x = torch.randn(3, 4, requires_grad=True)
    same_as_eager(UNCAPTURED[name], (x, torch.tensor([0, 1, 0])), (x, torch.tensor([3, 1, 2])))
    assert not any("nonzero" in graph or "local_scalar" in graph for graph in lowered.before)


def test_a_graph_that_does_not_compile_is_broken_instead(lowered, monkeypatch):
    def refusing(graph, *rest):
        if any("nonzero" in str(node.target) for node in graph.graph.nodes):
            raise NotImplementedError
        return lowered(graph, *rest)

    monkeypatch.setattr(inductor, "compile_with_passes", refusing)
    same_as_eager(lambda x: x.sin().nonzero() * 2, (torch.arange(4.0),))
    assert len(lowered.graphs) == 2


def test_other_backends_still_break(fresh_compiler):
    sd.compile(torch.sin)  # installs the hooks
    torch.compile(lambda x: x.sin().nonzero() * 2, backend="eager")(torch.arange(4.0))
    assert fresh_compiler["stats"]["unique_graphs"] == 2
