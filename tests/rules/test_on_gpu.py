"""The rules that take another route on a GPU than on the CPU."""

import pytest
import torch

import sparse_dispatch as sd
from gpu_path import never_waiting
from support import agree, close, dense64, message_of, sparse

CASES = {
    "sum of two": lambda a, b: a + b.t(),
    "product of two": lambda a, b: a @ b,
    "elementwise": lambda a, b: a * b,
    "rows": lambda a, b: a[[3, 0, 3]] - b[1:4],
    "broadcast": lambda a, b: a.expand(2, 5, 5) * b,
    "maximum": lambda a, b: a.amax(1) + b.sum(0),
}


@pytest.mark.parametrize("kind", ["messy_coo", "csr"])
@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_against_dense(gpu, function, kind):
    agree(function, *(sparse(5, 5, kind=kind, device=gpu) for _ in range(2)))


def test_products_with_no_terms(gpu):
    empty, full = (sparse(4, 4, density=density, device=gpu) for density in (0, 1))
    agree(torch.mm, empty, full)
    agree(torch.mm, full, empty)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128], ids=str)
def test_lines_of_any_dtype(gpu, dtype):
    dense = (torch.randn(4, 5, 3) * (torch.rand(4, 5, 1) < 0.5)).to(gpu, dtype)
    close(sd.wrap(dense.to_sparse_csr(dense_dim=1))[[3, 1]].to_dense(), dense[[3, 1]])


def test_adding_into_a_transposed_tensor_does_not_wait(gpu):
    a, dense = sd.wrap(sparse(4, 5, kind="messy_coo", device=gpu)), torch.randn(5, 4, device=gpu).t()
    expected = dense64(dense) + 2 * dense64(a)
    with never_waiting(gpu):
        dense.add_(a, alpha=2)
    close(dense, expected)


@pytest.mark.parametrize("upper", [True, False])
def test_a_triangular_solve_stays_on_the_device(gpu, upper):
    if gpu.type == "cpu" and not torch.backends.mkl.is_available():
        pytest.skip("MKL stands in for cuSPARSE")
    a = (sparse(5, 5, device=gpu).to_dense() + 4 * torch.eye(5, device=gpu)).to_sparse_csr()
    b = torch.randn(5, 2, device=gpu)
    agree(lambda a, b: torch.linalg.solve_triangular(a, b, upper=upper), a, b)
    singular = sd.wrap(a.to_dense().fill_diagonal_(0).to_sparse())
    assert "singular" in message_of(
        torch.linalg.LinAlgError, torch.linalg.solve_triangular, singular, b, upper=upper
    )
