import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from sparse_dispatch._rules import pointwise
from support import agree, close, compiled, dense64, every_float, every_kind, sparse


def takes_one_float(name):
    try:
        return pointwise._dense_function(name)(torch.ones(1)) is not NotImplemented
    except (TypeError, RuntimeError):
        return name == "imag"


@pytest.mark.parametrize(
    "name", list(filter(takes_one_float, (pointwise.LINEAR + pointwise.POINTWISE).split()))
)
def test_table_row(name):
    function = pointwise._dense_function(name)
    a = sparse(5, 6, kind="messy_coo", dtype=torch.float64) * 0.2
    if name == "imag":
        with sd.strict():
            close(function(sd.wrap(a * 2j)), dense64(a) * 2)
        return
    preserves_zero = not function(torch.zeros(1)).item()
    agree(function, a, sparse_result=preserves_zero, grad=function(torch.ones(1)).is_floating_point())


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a**2,
        lambda a: a.pow(0),
        lambda a: a.abs().pow(-1.0).clamp(max=9),
        lambda a: a.clamp(-0.5, 0.5),
        lambda a: torch.clamp(a, min=0.25),
        lambda a: a.clamp_max(-0.25),
        lambda a: F.hardtanh(a, 0.1, 0.5),
        lambda a: F.leaky_relu(a, 0.2),
        lambda a: F.gelu(a, approximate="tanh"),
        lambda a: F.threshold(a, 0.1, 7.0),
        lambda a: F.threshold(a, -0.1, 7.0),
        torch.nn.ReLU(),
        torch.nn.ELU(0.5),
    ],
)
def test_functions_with_arguments(function):
    a = sparse(5, 6, kind="csr")
    agree(function, a, sparse_result=not function(torch.zeros(1)).item())


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("number", [-0.5, 0, 0.5])
def test_comparisons(name, number):
    def compare(a):
        return getattr(a, f"__{name}__")(number)

    agree(
        compare, sparse(5, 6, kind="messy_coo"), sparse_result=not compare(torch.zeros(1)).item(), grad=False
    )


@every_kind
@every_float
def test_duplicates_add_first(kind, dtype):
    assert agree(torch.tanh, sparse(5, 6, kind=kind, dtype=dtype), sparse_result=True).dtype == dtype


def test_stored_zeros_stay():
    a = sd.wrap(-torch.eye(3).to_sparse_csr())
    assert a.relu()._nnz() == 3
    assert torch.equal(a.relu().col_indices(), a.col_indices())


@every_kind
def test_a_threshold_that_is_a_tensor(kind):
    a = sparse(5, 6, kind=kind, dtype=torch.float64)
    agree(lambda a: a * (a.abs() > a.abs().mean()), a, sparse_result=True)
    agree(lambda a: a.where(a > 0, torch.tensor(0.0)), a, sparse_result=True)
    for bound, keeps_zeros in ((0.5, True), (0.0, False), (-0.5, False)):
        agree(torch.minimum, a, torch.tensor(bound).double(), sparse_result=keeps_zeros)


def test_a_graph_cannot_read_a_threshold_and_says_so(fresh_compiler):
    a = sparse(5, 6)
    with pytest.warns(sd.FallbackWarning, match="gt"):
        close(compiled(torch.gt)(a, torch.tensor(0.5)), dense64(a) > 0.5)
