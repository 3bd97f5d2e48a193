"""Unchanged PyG layers under the backend, against eager PyG in float64."""

import copy

import pytest
import torch

from support import close, compiled

G = pytest.importorskip("torch_geometric.nn")

NODES, EDGES = 30, 100


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = G.LightGCN(NODES, 8, 2)

    def forward(self, x, edges):
        return self.model.get_embedding(edges) * x


LAYERS = {
    "GCNConv": lambda: G.GCNConv(8, 8),
    "SAGEConv": lambda: G.SAGEConv(8, 8),
    "GINConv": lambda: G.GINConv(torch.nn.Linear(8, 8)),
    "GATConv": lambda: G.GATConv(8, 8, heads=4),
    "GATv2Conv": lambda: G.GATv2Conv(8, 8, heads=4),
    "TransformerConv": lambda: G.TransformerConv(8, 8, heads=4),
    "LightGCN": Recommender,
}


def edges_in(form):
    """Unsorted, with duplicates, self loops and nodes that receive nothing."""
    edges = torch.randint(NODES - 2, (2, EDGES))
    if form == "edge_index":
        return edges
    adjacency = torch.sparse_coo_tensor(edges, torch.rand(EDGES), (NODES, NODES)).coalesce()
    return adjacency.to_sparse(layout=getattr(torch, f"sparse_{form}"))


def check(layer, edges, **options):
    twin, x = copy.deepcopy(layer).double(), torch.randn(NODES, 8)
    found = []
    for model, x in ((compiled(layer, **options), x), (twin, x.double())):  # noqa: B020
        y = model(x.requires_grad_(), edges.to(x.dtype) if edges.is_floating_point() else edges)
        found.append([y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])])
    close(found[0][0], found[1][0])
    close(*(torch.cat([grad.flatten() for grad in grads]) for _, *grads in found))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("form", ["edge_index", "csr", "coo"])
def test_layers(lowered, name, form):
    check(LAYERS[name](), edges_in(form), fullgraph=form == "edge_index")
    if form == "edge_index":
        assert lowered.programs and not lowered.wide_tensors(EDGES)


def test_through_inductor_without_fullgraph(fresh_compiler):
    check(LAYERS["GATConv"](), edges_in("edge_index"), fullgraph=False)
