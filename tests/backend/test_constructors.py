"""Sparse tensors that are built inside the graph."""

import pytest
import torch

import sparse_dispatch as sd
from lowered import without_inductor
from support import COO, CSC, CSR, agree, agree_compiled, close, compiled, dense64, sparse

EDGES = torch.tensor([[2, 0, 2, 1, 3], [1, 3, 1, 0, 4]])
OFFSETS = torch.tensor([0, 1, 1, 4, 5])
ROWS = torch.tensor([0, 2, 2, 2, 3])


def scattered(rows, values):
    return values.new_zeros(4, 5).index_put((rows, EDGES[1]), values, accumulate=True)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    ("build", "rows"),
    [
        (lambda v: torch.sparse_coo_tensor(EDGES, v, (4, 5)), EDGES[0]),
        (
            lambda v: torch.sparse_coo_tensor(indices=EDGES.flip(0), values=v, size=[5, 4]).coalesce().t(),
            EDGES[0],
        ),
        (lambda v: torch.sparse_csr_tensor(OFFSETS, EDGES[1], v, (4, 5)), ROWS),
        (lambda v: torch.sparse_csc_tensor(OFFSETS.int(), EDGES[1].int(), v, size=(5, 4)).t(), ROWS),
    ],
)
def test_constructors(build, rows, fullgraph, fresh_compiler):
    def function(values, x):
        a = build(values.sigmoid())
        return a @ x + a.tanh() @ x

    def oracle(values, x):
        a = scattered(rows, values.sigmoid())
        return a @ x + a.tanh() @ x

    agree(compiled(function, fullgraph=fullgraph), torch.randn(5), torch.randn(5, 3), oracle=oracle)
    assert fresh_compiler["stats"]["unique_graphs"] == 1 and not fresh_compiler["graph_break"]


def test_an_inferred_size_and_literal_indices():
    values = torch.randn(5)
    close(compiled(lambda v: torch.sparse_coo_tensor(EDGES, v))(values), scattered(EDGES[0], values))
    literal = compiled(lambda v: v * torch.sparse_coo_tensor([[0], [1]], [2.0], (1, 5)))(values)
    close(literal, torch.tensor([[0, 2.0, 0, 0, 0]]) * values)


@pytest.mark.parametrize("layout", [COO, CSR, CSC], ids=str)
def test_to_sparse(layout):
    def function(x, y):
        return x.relu().to_sparse(layout=layout) @ y

    agree_compiled(function, torch.randn(6, 7), torch.randn(7, 3), oracle=lambda x, y: x.relu() @ y)
    result = compiled(lambda x: x.relu().to_sparse(layout=layout))(-torch.ones(3, 3))
    assert (type(result), result.layout, result._nnz()) == (torch.Tensor, layout, 0)


def test_degree_normalisation_and_edge_dropout():
    def function(a, keep, x):
        scale = torch.sparse.sum(a.abs(), 1).to_dense().add(1).rsqrt()
        (row, col), values = a.indices(), a.values()
        values = values * scale[row] * scale[col]
        return torch.sparse_coo_tensor(a.indices()[:, keep], values[keep], a.shape) @ x

    def oracle(dense, x):
        scale = (dense.abs().sum(1) + 1).rsqrt()
        kept = torch.zeros(6, 6).index_put(tuple(a.indices()), keep.float())
        return (dense * kept * scale * scale[:, None]) @ x

    a = sparse(6, 6)
    keep, function = torch.rand(a._nnz()) < 0.7, compiled(function)
    agree(lambda a, x: function(a, keep, x), a, torch.randn(6, 3), oracle=oracle, wrap=lambda t: t)


@pytest.mark.parametrize(
    "use", [lambda a: a @ torch.ones(4), lambda a: a.to_dense(), lambda a: a * torch.rand(4)]
)
def test_bad_indices_raise(use):
    count = 100_000  # enough for Inductor to use threads, where its own bounds checks abort the process
    indices = torch.stack([torch.arange(count), torch.full((count,), 4)])

    def function(values):
        return use(torch.sparse_coo_tensor(indices, values, (count, 4), is_coalesced=True))

    with pytest.raises(IndexError, match="column index 4"):
        compiled(function)(torch.ones(count))


def test_a_false_claim_of_being_coalesced_raises():
    with pytest.raises(ValueError, match="is_coalesced=True"):
        compiled(lambda v: torch.sparse_coo_tensor(EDGES, v, (4, 5), is_coalesced=True).abs().sum())(
            torch.ones(5)
        )


def test_a_tensor_kept_on_a_module():
    class Cached(torch.nn.Module):
        adjacency = None

        def forward(self, x):
            if self.adjacency is None:
                self.adjacency = torch.sparse_coo_tensor(EDGES, torch.ones(5), (4, 5)).to_sparse_csr()
            return self.adjacency @ x

    model, x = Cached(), torch.randn(5, 2)
    for _ in range(2):
        close(compiled(model)(x), dense64(scattered(EDGES[0], torch.ones(5))) @ x.double())
    assert model.adjacency.layout == CSR and not isinstance(model.adjacency, sd.SparseTensor)


def test_identities_and_diagonals_made_in_the_graph(fresh_compiler):
    offsets = torch.tensor([0, -1, 2])

    def function(diagonals, x):
        bands = torch.sparse.spdiags(diagonals, offsets, (5, 4), torch.sparse_csr)
        return (bands + torch.eye(5, 4, layout=torch.sparse_coo)) @ x

    def oracle(diagonals, x):
        places = torch.arange(4) - torch.arange(5)[:, None] == offsets[:, None, None]
        return ((places * diagonals[:, None]).sum(0) + torch.eye(5, 4)) @ x

    with without_inductor():
        agree_compiled(function, torch.randn(3, 4), torch.randn(4, 2), oracle=oracle)
