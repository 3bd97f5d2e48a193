import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import sparse_dispatch as sd
from lowered import without_inductor
from support import agree, agree_compiled, close, dense64, every_kind, largest_allocation, message_of, sparse

HUGE = 200_000
NUMBERS = st.sampled_from([0.0, 0.0, 0.0, -1.0, 1.0, 2.0, torch.inf, -torch.inf, torch.nan])


@given(
    st.lists(st.tuples(NUMBERS, st.booleans()), min_size=24, max_size=24), st.integers(0, 2), st.booleans()
)
def test_ties_stored_zeros_and_nan_are_in_the_order_of_a_stable_sort(elements, dim, descending):
    x, stored = (torch.tensor(part).view(2, 3, 4) for part in zip(*elements, strict=True))
    stored |= x != 0
    a = sd.wrap(torch.sparse_coo_tensor(stored.nonzero().t(), x[stored], x.shape))
    expected = x.sort(dim=dim, descending=descending, stable=True)
    with sd.strict():
        for result in (a.sort(dim, descending), a.topk(a.size(dim), dim, descending)):
            torch.testing.assert_close(
                (result.values.to_dense(), result.indices), tuple(expected), equal_nan=True
            )
        for name in ("median", "nanmedian"):
            torch.testing.assert_close(getattr(a, name)(dim)[0], getattr(x, name)(dim)[0], equal_nan=True)
            torch.testing.assert_close(getattr(a, name)(), getattr(x, name)(), equal_nan=True)


@every_kind
@pytest.mark.parametrize("dim", [0, 1])
def test_topk_of_a_matrix(kind, dim):
    a = sparse(12, 9, kind=kind, density=1.0)
    agree(lambda a: a.topk(3, dim).values, a)
    indices = sd.wrap(a := sparse(12, 9, kind=kind)).topk(7, dim, largest=False).indices
    assert torch.equal(indices, dense64(a).float().argsort(dim=dim, stable=True).narrow(dim, 0, 7))


def test_a_huge_matrix_is_sorted_without_its_indices():
    a = sd.wrap(torch.sparse_coo_tensor([[4, 4, 4], [1, 5, 9]], [3.0, -2.0, 1.0], (HUGE, HUGE)))
    with sd.strict(), largest_allocation() as largest:
        values, indices = a.sort(1)
        assert a.kthvalue(HUGE, 1).indices[4] == 1 and not a.median(1).values.any()
    assert values.coalesce().indices()[1].tolist() == [0, HUGE - 2, HUGE - 1]
    assert indices.shape == a.shape and largest[0] < 100 * HUGE
    with pytest.raises(MemoryError, match="sort: 40,000,000,000 positions"):
        indices[0]


def test_the_indices_of_a_large_sort_are_those_of_the_tensor_as_it_was():
    a = sd.wrap(sparse(1100, 1000, kind="csr", density=0.01))
    expected, (_, indices) = a.to_dense().argsort(dim=1, stable=True), a.sort(1)
    a.neg_()
    assert torch.equal(indices, expected) and indices[3].tolist() == expected[3].tolist()


def test_compiled(fresh_compiler):
    def function(a):
        return (
            a.sort(1).values.to_dense()
            + a.topk(2, 1).values.sum() * a.median(0).values * a.kthvalue(8).values[:, None]
        )

    with without_inductor():
        agree_compiled(function, sparse(6, 9, kind="csr", density=0.8))


def test_bad_calls():
    a = sd.wrap(sparse(4, 5))
    calls = [(a.topk, 6), (a.kthvalue, 0), (a.cfloat().sort,)]
    assert_expected_inline(
        "\n".join(message_of(RuntimeError, *call) for call in calls),
        """\
topk: there are no 6 elements in a dimension of size 5
kthvalue: there is no element number 0 in a dimension of size 5
sort: complex numbers have no order""",
    )


def test_the_median_of_all_shares_its_gradient_between_ties():
    a = sd.wrap(torch.tensor([[1.0, 1, 0], [1, 2, 3]]).to_sparse()).requires_grad_()
    a.median().backward()
    close(a.grad, torch.tensor([[1, 1, 0], [1, 0, 0]]).double() / 3)
