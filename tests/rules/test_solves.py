import math
from unittest import mock

import pytest
import scipy.sparse.linalg
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from lowered import without_inductor
from support import (
    agree,
    agree_compiled,
    close,
    compiled,
    dense64,
    every_float,
    every_kind,
    message_of,
    sparse,
)


def regular(size, dtype=torch.float64):
    return (sparse(size, size).to_dense() + 8 * torch.eye(size)).to(dtype).to_sparse_csr()


@every_float
def test_every_dtype(dtype):
    agree(torch.linalg.solve, regular(9, dtype), torch.randn(9).to(dtype))


def test_spsolve():
    agree(torch.sparse.spsolve, regular(9), torch.randn(9).double(), oracle=torch.linalg.solve)


def test_compiled(fresh_compiler):
    def function(a, b):
        return torch.linalg.solve_triangular(a, torch.linalg.solve(a, b), upper=True)

    agree_compiled(function, regular(9), torch.randn(9, 2).double())


def test_bad_systems():
    a, b = sd.wrap(torch.diag(torch.tensor([1.0, 0, 2])).to_sparse()), torch.ones(3, 1)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.solve_triangular(a, b, upper=False)
    calls = [(a, b), (a[:2], b), (a, b.double())]
    assert_expected_inline(
        "\n".join(message_of(RuntimeError, torch.linalg.solve, *call) for call in calls),
        """\
solve: the matrix is singular
solve: needs a square matrix and a right-hand side that fits it, not shapes (2, 3) and (3, 1)
solve: needs one floating-point or complex dtype, not torch.float32 and torch.float64""",
    )


@pytest.fixture
def factorisations(monkeypatch):
    monkeypatch.setattr(scipy.sparse.linalg, "splu", counted := mock.Mock(wraps=scipy.sparse.linalg.splu))
    return counted


@every_kind
def test_factors_serve_later_calls_and_backward(factorisations, kind):
    a = (sd.wrap(sparse(6, 6, kind=kind, density=1.0, dtype=torch.float64))).requires_grad_()
    for b in torch.randn(3, 6).double():
        (torch.linalg.solve(a, b).sum() + a.slogdet()[1]).backward()
    assert factorisations.call_count == 1


def test_factors_serve_a_compiled_function(factorisations, fresh_compiler):
    function, a = compiled(lambda a, b: torch.linalg.solve(a, b)), regular(11)
    for b in torch.randn(3, 11).double():
        close(function(a, b), torch.linalg.solve(dense64(a), b))
    assert factorisations.call_count == 1


def test_changed_values_and_indices_never_meet_old_factors():
    native, b = regular(9), torch.randn(9).double()
    a, columns = sd.wrap(native), native.col_indices().numpy()
    for write in (
        lambda: None,
        lambda: native.values().numpy().__imul__(3),
        lambda: columns.__setitem__(..., 8 - columns),
    ):
        write()
        close(torch.linalg.solve(a, b), torch.linalg.solve(dense64(native), b))


def test_determinants_of_a_huge_matrix_and_of_a_singular_one():
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(50_000, 50_000))
    assert sd.wrap(line).logdet().item() == pytest.approx(math.log(50_001))
    assert torch.linalg.slogdet(sd.wrap(torch.ones(3, 3).to_sparse())) == (0, -math.inf)


def test_a_determinant_compiles_and_has_a_second_derivative(fresh_compiler):
    def curvature(a):
        return torch.autograd.grad(a.slogdet()[1], a, create_graph=True)[0].square().sum()

    agree(curvature, (torch.randn(4, 4).double() + 3 * torch.eye(4)).to_sparse())
    with without_inductor():
        agree_compiled(lambda a: a.logdet(), regular(9))


@pytest.mark.parametrize("transform", ["jacobian", "hessian"])
def test_vectorized_derivatives(transform):
    def derivative(a):
        function = lambda x: (torch.linalg.solve(a, x) * (a @ x).tanh()).sum()  # noqa: E731
        return getattr(torch.autograd.functional, transform)(function, x, vectorize=True)

    a, x = regular(7), torch.randn(7).double()
    close(derivative(sd.wrap(a)), derivative(dense64(a)))
