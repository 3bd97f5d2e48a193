import pytest
import torch

import sparse_dispatch as sd
from support import agree, agree_compiled, close, every_float, every_kind, sparse, stored_mask


def on_stored(function, mask, dim):
    def oracle(a):
        empty = ~mask.any(dim, keepdim=True)
        return function(a.masked_fill(~(mask | empty), -torch.inf), dim).masked_fill(~mask, 0)

    return oracle


@every_kind
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dim", [0, -1])
def test_stored_entries_alone_take_part(kind, name, dim):
    a = sparse(6, 8, kind=kind, dtype=torch.float64)
    oracle = on_stored(getattr(torch, name), stored_mask(a), dim)
    assert agree(lambda a: getattr(torch.sparse, name)(a, dim), a, oracle=oracle).layout == a.layout


@pytest.mark.parametrize("dim", range(4))
def test_batched_and_hybrid(dim):
    a = sd.wrap((sparse(2, 4, 5).to_dense()[..., None] * torch.randn(3)).double().to_sparse(3))
    oracle = on_stored(torch.softmax, stored_mask(a), dim)
    agree(lambda a: torch.sparse.softmax(a.to_sparse_csc(), dim), a, oracle=oracle)


@every_float
def test_large_values_and_long_rows(dtype):
    a = sd.wrap(torch.full((1, 3000), 1000.0, dtype=dtype).to_sparse_csr())
    close(torch.sparse.softmax(a, 1), torch.full((1, 3000), 1 / 3000, dtype=torch.float64), dtype)


def test_compiled(fresh_compiler):
    a = sparse(6, 8, kind="csr", dtype=torch.float64)
    agree_compiled(
        lambda a: torch.sparse.softmax(a, 1), a, oracle=on_stored(torch.softmax, stored_mask(a), 1)
    )
