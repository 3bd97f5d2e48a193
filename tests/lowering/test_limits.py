"""What cannot fit is refused at once, with its size."""

import pytest
import scipy.sparse
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from support import message_of, run_python


def test_under_a_memory_cap():
    script = """
        import resource, torch, sparse_dispatch as sd
        resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
        column = sd.wrap(torch.ones(1_000_000, 1).to_sparse())
        diagonal = sd.wrap(torch.sparse_coo_tensor(torch.arange(50_000).expand(2, -1), torch.ones(50_000)))
        for operation in [
            lambda: column.expand(-1, 1000),
            lambda: column.to_sparse_csr().expand(1000, -1, -1),
            lambda: column @ column.t(),
            lambda: column * column.t(),
            lambda: column.t().to_sparse_csr()[torch.zeros(1000).long()],
            lambda: diagonal + 1,
            lambda: diagonal.to_dense(),
            lambda: diagonal.logcumsumexp(0),
        ]:
            try:
                operation()
            except (MemoryError, sd.FallbackError) as error:
                print(error)
    """
    assert_expected_inline(
        run_python(script),
        """\
broadcast: the 1,000,000,000 entries of shape (1000000, 1000) would take 18.6 GiB, but there are only 4.0 GiB on cpu
broadcast: the 1,000,000,000 entries of shape (1000, 1000000, 1) would take 18.6 GiB, but there are only 4.0 GiB on cpu
matmul: the product's 1,000,000,000,000 or more entries would take 11,175.9 GiB, but there are only 4.0 GiB on cpu
matching two patterns: the 1,000,000,000,000 pairs of entries would take 14,901.2 GiB, but there are only 4.0 GiB on cpu
index: the 1,000,000,000 chosen entries would take 11.2 GiB, but there are only 4.0 GiB on cpu
to_dense: a dense tensor of shape (50000, 50000) would take 9.3 GiB, but there are only 4.0 GiB on cpu
to_dense: a dense tensor of shape (50000, 50000) would take 9.3 GiB, but there are only 4.0 GiB on cpu
logcumsumexp: there is no sparse rule for these arguments, and a dense copy of shape (50000, 50000) would take 9.3 GiB, above the limit of 2 GiB; call to_dense() yourself if that is what you want
""",
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda a: sd.wrap(scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(2**40, 2**40))),
        lambda a: a.expand(2**20, -1, -1),
        lambda a: torch.cat([a] * 8),
        lambda a: torch.block_diag(a, a, a),
        lambda a: a.reshape(-1, 1) @ a.reshape(1, -1),
    ],
)
def test_more_elements_than_64_bits_can_count(make):
    a = sd.wrap(torch.sparse_coo_tensor(torch.tensor([[5], [2**30 - 1]]), torch.ones(1), (2**30, 2**30)))
    assert "elements, and torch counts to 2**63" in message_of(RuntimeError, make, a)


@pytest.mark.skipif(sd.lowering.limits.memory_of(torch.device("cpu")) < 12 << 30, reason="maps 8 GiB")
def test_offsets_past_two_billion_elements():
    """Only the pages that are touched take memory."""
    rows = 2**25 + 1
    x = torch.empty(rows, 64)
    x[0], x[-1] = 1, torch.arange(64)
    a = sd.wrap(
        torch.sparse_coo_tensor(torch.tensor([[0, 0], [0, rows - 1]]), torch.tensor([2.0, 3]), (1, rows))
    )
    assert torch.equal(a @ x, 2 + 3 * x[-1:])
    assert torch.sparse.sampled_addmm(a, torch.ones(1, 64), x.t(), beta=0).values().tolist() == [64, 2016]
    attended = torch.nn.functional.scaled_dot_product_attention(torch.zeros(1, 64), x, x, a != 0)
    assert torch.equal(attended, (1 + x[-1:]) / 2)
