"""Operators on a matrix whose dense copy could not be made. OpInfo's samples hold their other arguments."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from lowered import without_inductor
from support import agree, agree_compiled, close, dense64, every_kind, message_of, sparse

HUGE, SIDE = 200_000, 6
IDS = torch.tensor([[5, 0, 3], [1, 1, 2]])


def corner(x):
    return x[(slice(SIDE),) * x.dim()].to_dense()


def column(a, like):
    return torch.arange(like, dtype=a.dtype).remainder(SIDE)[:, None]


# Zeros added to the right and below change no element in the corner of the result.
FUNCTIONS = {
    "gather": lambda a: a.gather(1, IDS),
    "take": lambda a: a.take(IDS * a.size(1) + IDS.flip(1)),
    "take_along_dim": lambda a: a.take_along_dim(IDS[:1], 1),
    "embedding": lambda a: F.embedding(IDS, a, padding_idx=1),
    "pad": lambda a: F.pad(a, (2, 0, 1, 3)),
    "cumsum": lambda a: a.cumsum(1) + a.cumsum(0),
    "diff": lambda a: a.diff(dim=0)[:4],
    "matrix_power": lambda a: torch.linalg.matrix_power(a, 3),
    "cdist": lambda a: torch.cdist(a[:SIDE], a[:4]) + torch.cdist(a[:SIDE], a[:4], 1),
    "cdist, p=inf": lambda a: torch.cdist(a[:SIDE], a[:4], torch.inf),
    "cosine_similarity": lambda a: F.cosine_similarity(a, a.t()),
    "mse_loss": lambda a: F.mse_loss(a, a.t(), reduction="sum"),
    "sampled einsum": lambda a: torch.einsum("ik,jk,ij->ij", x := column(a, len(a)), x + 1, a),
    "chained einsum": lambda a: torch.einsum("ij,jk,kl->il", a, a.t(), column(a, len(a))),
    "multi_dot": lambda a: torch.linalg.multi_dot([a, a, column(a, len(a))]),
    "outer indexing": lambda a: a[IDS[0, :, None], IDS.flatten()],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_the_small_dense_corner(name):
    small = sparse(SIDE, SIDE, density=0.6, dtype=torch.float64)
    a = sd.wrap(torch.sparse_coo_tensor(small.indices(), small.values(), (HUGE, HUGE))).requires_grad_()
    twin = dense64(small).requires_grad_()
    with sd.strict():
        results = [corner(FUNCTIONS[name](x)) for x in (a, twin)]
        sum(x.sin().sum() for x in results).backward()
    close(*results)
    close(corner(a.grad), twin.grad * (twin != 0))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled(name, fresh_compiler):
    with without_inductor():
        agree_compiled(FUNCTIONS[name], sparse(SIDE, SIDE, kind="csr", density=0.6, dtype=torch.float64))


def test_summaries_through_inductor(fresh_compiler):
    def function(a):
        found, counts = a.detach().unique(return_counts=True)
        constant = a.detach().histc(4).square().sum() + (found * counts).sum()
        return (
            a.logsumexp(1) * constant
            + a.cumsum(1).sum(0)
            + torch.cdist(a, a[:2]).sum(1)
            + a.topk(2).values.sum(1)
        )

    agree_compiled(function, sparse(SIDE, SIDE, kind="csr", density=0.6, dtype=torch.float64))


def test_summaries_count_the_absent_zeros():
    a = sd.wrap(torch.sparse_coo_tensor([[1, 7, 7], [0, 3, 4]], [2.0, -2.0, 2.0], (HUGE, HUGE)).double())
    with sd.strict():
        assert a.histc(3).tolist() == [1, HUGE**2 - 3, 2]
        assert [x.tolist() for x in a.unique(return_counts=True)] == [[-2, 0, 2], [1, HUGE**2 - 3, 2]]
        close(a.logsumexp(1)[:2], torch.tensor([HUGE, HUGE - 1 + torch.e**2], dtype=torch.float64).log())


@every_kind
def test_equal_rows_are_no_distance_apart(kind):
    a = sparse(8, 6, kind=kind, dtype=torch.float64)
    exact = lambda a: torch.cdist(a, a, compute_mode="donot_use_mm_for_euclid_dist")  # noqa: E731
    assert not agree(lambda a: torch.cdist(a, a), a, oracle=exact).diagonal().any()


def with_ties(*shape, kind):
    a = sd.wrap(sparse(*shape, kind=kind, dtype=torch.float64))
    return sd.unwrap(a.sign() * a.abs().ceil().clamp_max(2))


@every_kind
@pytest.mark.parametrize("is_dense", [False, True])
def test_every_tie_for_the_largest_difference_gets_the_gradient(kind, is_dense):
    a, b = with_ties(8, 6, kind=kind), with_ties(10, 6, kind=kind)
    agree(lambda a, b: torch.cdist(a, b, torch.inf), a, b.to_dense() if is_dense else b)


def test_the_largest_difference_skips_nan_as_for_dense_rows():
    x = torch.tensor([[torch.nan, 0, 2], [torch.inf, 1, 0], [0, 0, 0], [-torch.inf, torch.nan, 3]])
    a = sd.wrap(x.to_sparse_csr())
    assert torch.equal(torch.cdist(a, a, torch.inf), torch.cdist(x, x, torch.inf))


@every_kind
@pytest.mark.parametrize("dim", [0, -1])
def test_unique_rows_and_columns_are_in_the_dense_order(kind, dim):
    a = with_ties(*((60, 6) if dim == 0 else (6, 60)), kind=kind)
    with sd.strict():
        found, *rest = sd.wrap(a).unique(dim=dim, return_inverse=True, return_counts=True)
    expected = a.to_dense().unique(dim=dim, return_inverse=True, return_counts=True)
    assert sd.is_sparse(found) and all(map(torch.equal, (found.to_dense(), *rest), expected))


def test_unique_rows_of_a_huge_matrix():
    ids, values = [[1, 1, 7, 7, 9, 9], [3, HUGE - 1] * 3], [2.0, 1.0, 2.0, -1.0, 2.0, 1.0]
    with sd.strict():
        found, counts = sd.wrap(torch.sparse_coo_tensor(ids, values, (HUGE, HUGE))).unique(
            dim=0, return_counts=True
        )
    assert found[:, [3, -1]].tolist() == [[0, 0], [2, -1], [2, 1]] and counts.tolist() == [HUGE - 3, 1, 2]


def test_unique_rows_compiled(fresh_compiler):
    agree_compiled(lambda a: a.unique(dim=0), with_ties(40, 3, kind="csr"), grad=False)


def test_outer_indexing_past_the_limit_names_the_sparse_form():
    a, ids = sd.wrap(torch.sparse_coo_tensor([[0], [0]], [1.0], (40_000, 40_000))), torch.arange(40_000)
    assert_expected_inline(
        message_of(sd.FallbackError, a.__getitem__, (ids[:, None], ids)),
        """index: the result is dense, and its 40000 x 40000 elements would take 6.0 GiB, above the limit of 2 GiB; a[rows][:, columns] stays sparse""",
    )


def test_bad_indices():
    a = sd.wrap(sparse(4, 5))
    calls = [(a.gather, 1, IDS), (a.gather, 0, IDS[0]), (a.take, IDS * 4), (a.gather, 1, -IDS[1:])]
    assert_expected_inline(
        "\n".join(message_of(RuntimeError, *call) for call in calls),
        """\
gather: index 5 is out of range for dimension 1, of size 5
gather: an index of shape (3,) does not fit a tensor of shape (4, 5) outside dimension 0
take: index 20 is out of range for dimension 0, of size 20
gather: index -1 is out of range for dimension 1, of size 5""",
    )
