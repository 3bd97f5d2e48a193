import pytest
import torch

import sparse_dispatch as sd
from support import agree, every_float, every_kind, message_of, sparse


@every_kind
@pytest.mark.parametrize("dim", [None, 0, -1, (0, 1)])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("function", [torch.sum, torch.mean])
def test_matrix(kind, dim, keepdim, function):
    agree(lambda a: function(a, dim, keepdim), sparse(5, 6, kind=kind), sparse_result=False)


@pytest.mark.parametrize("dim", [0, 2, (0, 2), (1, 2)])
@pytest.mark.parametrize("sparse_dims", [1, 2, 3])
def test_higher_ranks(dim, sparse_dims):
    a = torch.randn(4, 5, 3).to_sparse(sparse_dims)
    agree(lambda a: a.sum(dim), a)
    agree(lambda a: a.sum(axis=dim, keepdims=True), a)


@every_kind
def test_sparse_sum_stays_sparse(kind):
    agree(
        lambda a: torch.sparse.sum(a, 1),
        sparse(5, 6, kind=kind),
        oracle=lambda a: a.sum(1),
        sparse_result=True,
    )
    agree(torch.sparse.sum, sparse(5, 6, kind=kind), oracle=torch.sum, sparse_result=False)


@every_float
def test_long_sums_round_once(dtype):
    a = sd.wrap(torch.ones(2, 3000, dtype=dtype).to_sparse_csr())
    assert torch.equal(a.sum(1), torch.full((2,), 3000.0).to(dtype))
    assert a.mean().item() == 1


def test_counting():
    a = sd.wrap(torch.tensor([[1.0, -1], [2, 3]]).to_sparse())
    assert torch.equal((a > 0).sum(1), torch.tensor([1, 2]))


def test_bad_dimension():
    assert "dimension 2 is out of range" in message_of(IndexError, sd.wrap(sparse(3, 4)).sum, 2)
