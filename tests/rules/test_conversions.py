import pytest
import torch

import sparse_dispatch as sd
from support import (
    BSC,
    BSR,
    COO,
    CSC,
    CSR,
    agree,
    close,
    dense64,
    every_float,
    every_kind,
    sparse,
    stored_mask,
)


@every_kind
@pytest.mark.parametrize("layout", [COO, CSR, CSC], ids=str)
def test_layouts(kind, layout, device):
    a = sparse(5, 6, kind=kind, device=device)
    result = agree(lambda a: a.to_sparse(layout=layout), a, oracle=lambda a: a)
    assert result.layout == layout
    assert torch.equal(stored_mask(result), stored_mask(a))
    with torch.sparse.check_sparse_tensor_invariants():
        close(sd.unwrap(result.detach()).clone().to_dense(), a)


@every_kind
def test_coalesce(kind):
    a = sparse(5, 6, kind=kind)
    result = agree(lambda a: a.coalesce(), a, oracle=lambda a: a)
    assert result.is_coalesced()
    assert result.values().numel() == stored_mask(a).sum()


@every_float
def test_many_duplicates_round_once(dtype):
    ones = torch.sparse_coo_tensor(torch.ones(1, 3000, dtype=torch.long), torch.ones(3000, dtype=dtype), (2,))
    assert torch.equal(sd.wrap(ones).to_dense(), torch.tensor([0.0, 3000]).to(dtype))


def test_coalesce_with_the_largest_sizes():
    n = 2**31 + 5
    a = sd.wrap(torch.sparse_coo_tensor([[n - 1, 0, n - 1], [7, n - 1, 7]], [1.0, 2, 3], (n, n))).coalesce()
    assert (a.indices().tolist(), a.values().tolist()) == ([[0, n - 1], [n - 1, 7]], [2, 4])


@pytest.mark.parametrize(
    "convert", [lambda a: a.double(), lambda a: a.to("cpu", torch.float64), lambda a: a.type(torch.float64)]
)
def test_dtypes(convert):
    assert agree(convert, sparse(5, 6, kind="csr"), sparse_result=True).dtype == torch.float64


def test_dense_tensor_takes_the_dtype_of_a_sparse_one():
    assert torch.ones(2).to(sd.wrap(sparse(2, 2)).half()).dtype == torch.float16


def test_truncation_adds_duplicates_first():
    a = sd.wrap(torch.sparse_coo_tensor([[0, 0]], [0.6, 0.6], (1,)))
    assert a.long().to_dense().tolist() == [1]


@every_kind
def test_sparse_mask(kind):
    mask = sparse(5, 6, kind=kind)
    agree(lambda x: x.sparse_mask(sd.wrap(mask)), torch.randn(5, 6), oracle=lambda x: x * stored_mask(mask))


@every_kind
@pytest.mark.parametrize("transpose", [torch.t, lambda a: a.T, lambda a: a.mT, lambda a: a.permute(1, 0)])
def test_transpose(kind, transpose):
    a = sparse(5, 6, kind=kind)
    result = agree(transpose, a, sparse_result=True)
    assert result.layout == {COO: COO, CSR: CSC, CSC: CSR, BSR: BSC, BSC: BSR}[a.layout]
    close(result.t(), dense64(a))
