import pytest
import torch

import sparse_dispatch as sd
from support import agree, agree_compiled, compiled, dense64, sparse


@pytest.mark.parametrize("alpha", [-1, 0, 2])
def test_a_boolean_sum_with_alpha(alpha):
    a, x = sparse(3, 7).bool(), torch.rand(3, 7) < 0.3
    result = compiled(lambda a, x: torch.add(x, a, alpha=alpha))(a, x)
    assert torch.equal(sd.wrap(result).to_dense(), torch.add(x, dense64(a).bool(), alpha=alpha))


def test_an_empty_tensor_at_indices_that_depend_on_the_data():
    function = compiled(lambda a, x: x[a.coalesce().indices()[0]] + 1)
    assert function(sparse(3, 3, kind="messy_coo", density=0), torch.ones(0, 2)).shape == (0, 2)
    with pytest.raises(IndexError):
        function(sparse(3, 3, kind="messy_coo", density=1), torch.ones(0, 2))


@pytest.mark.parametrize("density", [0, 0.5])
def test_complex_sums_of_empty_and_expanded_tensors(density):
    a = sparse(8, density=density, dtype=torch.complex128)
    agree_compiled(lambda a: a * a.sum(0, True) + a, a)


def test_a_complex_sum_into_an_empty_dense_tensor():
    a, x = sparse(4, 0, dtype=torch.complex128), torch.ones(4, 0, dtype=torch.complex128)
    agree_compiled(lambda a, x: x.clone().add_(a, alpha=2), a, x)


def test_a_batched_product_whose_size_depends_on_the_data():
    a, w = torch.randn(3, 6, 8).bfloat16().to_sparse(1), torch.randn(8, 5).bfloat16()
    agree(compiled(lambda a, w: a @ w, dynamic=True), a, w, oracle=torch.matmul, wrap=lambda t: t)


def test_a_shape_that_is_empty_only_by_its_symbols():
    function = compiled(lambda x, step: x.reshape(len(x) * ((step - 1) // step)) + 1, dynamic=True)
    assert function(torch.ones(2, 1, 0), 2).shape == (0,)


def test_an_operand_that_is_empty_only_by_its_symbols():
    function = compiled(lambda a, key: a.tril(-1).flip(3, 0, 2)[key], dynamic=True)
    key = torch.tensor([[0], [1], [1]]), slice(2, 3, 1), -1, slice(-1, -1, 2)
    assert function(torch.eye(3)[:2].view(2, 1, 1, 3).to_sparse_csc(), key).shape == (3, 1, 0, 0)
