import pytest
import torch

import sparse_dispatch as sd
from support import KINDS, agree, close, dense64, every_float, every_kind, message_of, sparse


@every_kind
@pytest.mark.parametrize(
    "function", [lambda a: a * 3, lambda a: 0.5 * a, lambda a: a / 4, lambda a: sum([a, a, -a])]
)
def test_scaling_by_a_number(kind, function):
    agree(function, sparse(5, 6, kind=kind), sparse_result=True)


@every_kind
@pytest.mark.parametrize("shape", [(), (1,), (6,), (5, 1), (5, 6)])
@pytest.mark.parametrize("function", [torch.mul, lambda a, x: x * a, torch.div])
def test_scaling_by_a_tensor(kind, shape, function):
    agree(function, sparse(5, 6, kind=kind), torch.rand(shape) + 1, sparse_result=True)


def test_scaling_a_hybrid_tensor():
    a = (sparse(5, 6).to_dense()[..., None] * torch.randn(3)).to_sparse(2)
    for shape in [(3,), (5, 1, 1), (6, 3)]:
        agree(torch.mul, a, torch.randn(shape), sparse_result=True)


def test_absent_entries_times_infinity_are_zero():
    a = sd.wrap(torch.tensor([[2.0, 0], [0, 0]]).to_sparse())
    assert (a * torch.tensor([1, torch.inf])).to_dense().tolist() == [[2, 0], [0, 0]]
    assert (a / torch.tensor([[4.0], [0]])).to_dense().tolist() == [[0.5, 0], [0, 0]]
    infinite = sd.wrap(torch.full((2, 2), torch.inf).to_sparse())
    assert (
        (infinite * a).to_dense().tolist() == (a * infinite).to_dense().tolist() == [[torch.inf, 0], [0, 0]]
    )


@every_kind
@pytest.mark.parametrize("other", KINDS)
@pytest.mark.parametrize("function", [torch.add, lambda a, b: torch.sub(a, b, alpha=3), torch.mul])
def test_two_patterns(kind, other, function):
    a = sparse(5, 6, kind=kind)
    assert agree(function, a, sparse(5, 6, kind=other), sparse_result=True).layout == a.layout


@every_float
def test_sum_of_two_patterns_in_every_dtype(dtype):
    assert agree(torch.add, sparse(5, 6, dtype=dtype), sparse(5, 6, dtype=dtype)).dtype == dtype


@pytest.mark.parametrize(
    "function", [lambda a, x: a + x, lambda a, x: x - a, lambda a, x: (1 - a) * x + (a + 2)]
)
def test_sums_with_dense_operands_are_dense(function):
    agree(function, sparse(5, 6, kind="csr"), torch.randn(6), sparse_result=False)


def test_type_promotion():
    a = sd.wrap(sparse(3, 4, dtype=torch.float16))
    assert (a * torch.ones(4)).dtype == (a + sd.wrap(sparse(3, 4))).dtype == torch.float32
    assert (a * torch.tensor(2.0)).dtype == torch.float16


def test_a_native_operand_mixes_in():
    a, b = sparse(5, 6, kind="csr"), sparse(5, 6)
    close(b + sd.wrap(a), dense64(a) + dense64(b))


def test_shapes_that_do_not_broadcast():
    message = message_of(RuntimeError, torch.mul, sd.wrap(sparse(3, 4)), torch.ones(5))
    assert message == "mul: shapes (3, 4) and (5,) do not broadcast; dimension 1 has sizes 4 and 5"
