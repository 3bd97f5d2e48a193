import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

import sparse_dispatch as sd
from support import close, largest_allocation, message_of

IDS = torch.tensor([[3, 1, 3], [0, 7, 2], [1, 1, 1], [8, 3, 0], [5, 6, 4]])

LOSSES = {
    "rows": lambda w, ids, sparse: F.embedding(ids, w, padding_idx=-9, sparse=sparse).sin().sum(),
    "bags": lambda w, ids, sparse: F.embedding_bag(ids[None], w, sparse=sparse).sin().sum(),
    "twice": lambda w, ids, sparse: (
        F.embedding(ids, w, sparse=sparse) * F.embedding(ids // 2, w, sparse=sparse)
    ).sum(),
    "tied": lambda w, ids, sparse: (F.embedding(ids, w, sparse=sparse) @ w.t()).sin().sum(),
}


@pytest.fixture
def table():
    sd.wrap(torch.nn.Identity())
    return torch.randn(10, 4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_each_sample_gets_its_gradient(table, name, chunk_size):
    each = vmap(grad(LOSSES[name]), (None, 0, None), chunk_size=chunk_size)
    with sd.strict():
        found = each(table, IDS, True)
    assert sd.is_sparse(found) == (name != "tied")
    close(found, each(table.double(), IDS, False))


def test_clipping_each_sample_and_differentiating_that(table):
    def total(w, sparse):
        def clipped(ids):
            gradient = grad(LOSSES["rows"])(w, ids, sparse)
            return gradient / (1 + gradient.square().sum())

        return vmap(clipped)(IDS).sum(0).square().sum()

    close(grad(total)(table, True), grad(total)(table.double(), False))


def test_no_sample_gets_a_copy_of_the_table(table):
    table = torch.randn(100_000, 4)
    with largest_allocation() as found:
        vmap(grad(LOSSES["rows"]), (None, 0, None))(table, IDS, True)
    assert found[0] <= table.nbytes


def test_a_computed_table_is_a_fallback_and_a_bad_id_an_error(table):
    each = vmap(grad(lambda w, ids, sparse: LOSSES["rows"](w * 2, ids, sparse)), (None, 0, None))
    with pytest.warns(sd.FallbackWarning, match="computed table"):
        close(each(table, IDS, True), each(table.double(), IDS, False))
    assert "id 10 " in message_of(
        IndexError, vmap(grad(LOSSES["rows"]), (None, 0, None)), table, IDS + 2, True
    )
