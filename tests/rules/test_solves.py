import pytest
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from support import agree, agree_compiled, every_float, message_of, sparse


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
