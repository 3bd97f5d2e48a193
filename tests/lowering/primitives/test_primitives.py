import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparse_dispatch.lowering.kernels.indices import sort_keys
from sparse_dispatch.lowering.primitives import sampled_dot, segment_reduce
from sparse_dispatch.lowering.primitives.group import group, locate
from sparse_dispatch.lowering.primitives.matrix import Entries
from support import message_of

ENTRIES = Entries(torch.tensor([2, 0, 2, 2]), torch.tensor([1, 3, 1, 0]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_derivatives_of_any_order(dtype):
    weights, p, q = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(4,), (3, 2), (4, 2)])
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda w, x: segment_reduce.segment_reduce(ENTRIES, w, x, 3), (weights, q))
        assert check(lambda p, q: sampled_dot.sampled_dot(ENTRIES, p, q), (p, q))


def test_operators_check_their_own_input():
    reduce = segment_reduce.segment_reduce
    assert "column index 3" in message_of(IndexError, reduce, ENTRIES, None, torch.ones(3, 2), 3)
    assert "weights of shape (5,)" in message_of(
        ValueError, reduce, ENTRIES, torch.ones(5), torch.ones(4, 2), 3
    )
    assert "do not match" in message_of(
        ValueError, sampled_dot.sampled_dot, ENTRIES, torch.ones(3, 2), torch.ones(4, 3)
    )


@pytest.mark.parametrize("bound", [1, 7, 2**11, 2**12, 2**30, 2**45, 2**62])
@pytest.mark.parametrize("count", [0, 1, 50_000])
def test_sort_is_stable(bound, count):
    keys = torch.randint(bound, (count,))
    ordered, order = sort_keys(keys, bound)
    expected = keys.sort(stable=True)
    assert torch.equal(ordered, expected.values) and torch.equal(order.long(), expected.indices)


positions = st.lists(st.tuples(*[st.integers(0, 3)] * 3), max_size=20)


@given(positions, positions, st.sampled_from([4, 2**40]))
def test_group_and_locate(entries, wanted, size):
    def columns(listed):
        return list(torch.tensor(listed, dtype=torch.int64).reshape(-1, 3).t())

    distinct, order, offsets = group(columns(entries), [size] * 3)
    expected = sorted(set(entries))
    assert list(map(tuple, distinct.t().tolist())) == expected
    members = [order[begin:end].tolist() for begin, end in itertools.pairwise(offsets)]
    assert members == [[k for k, entry in enumerate(entries) if entry == position] for position in expected]
    found = locate(columns(wanted), list(distinct), [size] * 3)
    assert found.tolist() == [expected.index(p) if p in expected else len(expected) for p in wanted]
