"""The kernels that make patterns, at sizes that reach their parallel and their skewed paths."""

import pytest
import scipy.sparse
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.ir.updates import Terms
from sparse_dispatch.lowering.kernels.axis import Axis
from sparse_dispatch.lowering.kernels.cpu import sparse_product as cpu
from sparse_dispatch.lowering.kernels.cpu.group_entries import group_entries
from sparse_dispatch.lowering.kernels.cpu.sum_terms import sum_terms
from sparse_dispatch.lowering.kernels.reference import sparse_product as reference
from sparse_dispatch.lowering.primitives.matrix import Entries
from support import close, every_float


def skewed(size, count):
    return (torch.rand(count).double() ** 6 * size).long()


@pytest.mark.parametrize("sizes", [(1,), (70_000,), (3, 5), (300_000, 1 << 20), (2, 1, 9, 40_000)], ids=str)
@pytest.mark.parametrize("count", [1, 20, 3000, 100_000])
def test_group_entries(sizes, count):
    ids, values = [skewed(size, count) for size in sizes], torch.randn(count)
    distinct, inverse, counts = torch.stack(ids).unique(dim=1, return_inverse=True, return_counts=True)
    listed, summed = group_entries(ids, sizes), group_entries([t.int() for t in ids], sizes, values)
    assert torch.equal(listed.indices[0], distinct) and torch.equal(summed.indices[0], distinct)
    assert torch.equal(listed.order, inverse.argsort(stable=True)) and torch.equal(
        listed.offsets.diff(), counts
    )
    close(summed.sums, torch.zeros(len(counts)).double().index_add(0, inverse, values.double()))


def test_group_entries_refuses_what_it_cannot_pack_or_trust():
    ids = torch.tensor([0, 4, 2])
    assert (
        group_entries([ids], [4])
        is group_entries([-ids], [9])
        is group_entries([ids, ids], [1 << 32] * 2)
        is None
    )


@every_float
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_large_matrices_against_scipy(dtype, index):
    def matrix(rows, columns):
        ids = (
            skewed(rows, 30_000).to(index).numpy(),
            (columns - 1 - skewed(columns, 30_000)).to(index).numpy(),
        )
        return sd.wrap(scipy.sparse.csr_array((torch.randn(30_000).numpy(), ids), (rows, columns))).to(dtype)

    a, b, c = matrix(300_000, 300_000), matrix(300_000, 300_000), matrix(300_000, 300_000)[:, :-50]
    x, y, z, rows = (
        *(sd.to_scipy(t.double()) for t in (a, b, c)),
        skewed(300_000, 20_000) // 1000 * 1000 + 500,
    )
    pairs = [
        (a.t().to_sparse_csr(), x.T.tocsr()),
        (a.sub(b, alpha=2), x - 2 * y),
        (a[rows], x[rows.numpy()]),
        (a.t() @ c, (x.T @ z).tocsr()),
    ]
    for actual, expected in pairs:
        expected.sort_indices()
        actual = actual.to_sparse_csr()
        assert actual._pattern.checked().is_coalesced
        difference = abs(sd.to_scipy(actual.double()) - expected).max()
        assert difference <= 2 * torch.finfo(dtype).eps * abs(expected).max() * (
            8 if dtype.itemsize > 2 else 1
        )


def factor(row, rows, columns):
    axes = Entries(row, torch.randint(columns, row.shape)).axes(rows, columns, row.device)
    return reference.Factor(*axes, torch.randn(len(row)).double())


def test_sparse_products_against_the_reference():
    a, b, mask = (factor(skewed(m, 2000), m, n) for m, n in [(300, 5000), (5000, 70), (300, 300)])
    torch.testing.assert_close(cpu.sparse_product(a, b), reference.sparse_product(a, b))
    b = factor(skewed(300, 2000), 300, 5000)
    b.values[0] = torch.inf
    dots = [kernels.sampled_sparse_dot(*mask[:2], a, b) for kernels in (cpu, reference)]
    torch.testing.assert_close(*dots, equal_nan=True)


@pytest.fixture(params=[1, 5], ids="{} threads".format)
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("columns", [40, 300_000])
def test_a_row_with_half_of_the_entries(threads, columns):
    def matrix(count):
        row = torch.randint(3000, (count,)).masked_fill(torch.rand(count) < 0.5, 1234)
        ids, values = torch.stack([row, torch.randint(columns, (count,))]), torch.randint(1, 9, (count,))
        return sd.wrap(torch.sparse_coo_tensor(ids, values.float(), (3000, columns)))

    def same(actual, expected):
        assert actual._pattern.checked().is_coalesced
        assert (sd.to_scipy(actual) != expected).nnz == 0 and actual._nnz() == expected.nnz

    a, b, rows = matrix(200_000), matrix(90_000), torch.tensor([5, 1234, 0, 1234, 2999])
    x, y = sd.to_scipy(a).tocsr(), sd.to_scipy(b).tocsr()
    same(a.coalesce(), x)
    a, b = a.to_sparse_csr(), b.to_sparse_csr()
    for actual, expected in [
        (a, x),
        (a.to_sparse_coo(), x),
        (a.t().to_sparse_csr(), x.T),
        (a[rows], x[rows.numpy()]),
    ]:
        same(actual, expected)
    same(a + b, x + y)
    same(b.add(a, alpha=2), y + 2 * x)


@pytest.mark.parametrize("columns", [1, 70, 5000])
def test_threads_share_the_long_rows_of_a_product(columns, threads):
    lengths = torch.tensor([1 << 15, 3, 0, 90_000, (1 << 15) - 1, 40_000])
    a, b = factor(torch.repeat_interleave(lengths), 6, 900), factor(skewed(900, 1200), 900, columns)
    grad = factor(torch.arange(6).repeat(40), 6, columns)
    shared = cpu.sparse_product(a, b), cpu.sampled_sparse_dot(*a[:2], grad, b)
    torch.testing.assert_close(shared[0], reference.sparse_product(a, b))
    torch.testing.assert_close(shared[1], reference.sampled_sparse_dot(*a[:2], grad, b))
    torch.set_num_threads(3)
    assert torch.equal(cpu.sparse_product(a, b)[2], shared[0][2])


@pytest.mark.parametrize("columns", [30_000, 1 << 24])
def test_a_product_in_one_pass(columns, threads):
    a, b = factor(torch.randint(3000, (9000,)), 3000, 4000), factor(skewed(4000, 9000), 4000, columns)
    found = cpu._in_one_pass(cpu._operands([a, b], torch.int32), columns)
    torch.testing.assert_close(found, reference.sparse_product(a, b))
    assert found[0].diff().min() < 128 < found[0].diff().max()
    torch.set_num_threads(3)
    assert torch.equal(cpu.sparse_product(a, b)[2], found[2])


@pytest.mark.parametrize(("columns", "k"), [(1, 1), (70, 70), (500, 6), (40_000, 9)])
@pytest.mark.parametrize("largest", [False, True])
def test_the_best_of_a_products_rows(columns, k, largest, threads, monkeypatch):
    monkeypatch.setattr(reference, "_TERMS_AT_ONCE", 2000)
    a, b = factor(skewed(60, 400), 60, 90), factor(skewed(90, 900), 90, columns)
    a.values.round_(), b.values.round_()  # for ties, and sums that cancel
    b.values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    offsets, ids, values = reference.sparse_product(a, b)
    dense = values.new_zeros(60, columns).index_put((torch.repeat_interleave(offsets.diff()), ids), values)
    expected = [x[:, :k] for x in dense.sort(stable=True, descending=largest)]
    for kernels in (cpu, reference):
        torch.testing.assert_close(kernels.product_topk(a, b, k, largest), expected, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 900, 10**7])
@pytest.mark.parametrize("in_order", [False, True])
def test_threads_share_the_search_for_distinct_ids(rows, in_order, threads):
    ids, x = skewed(rows, 70_000), torch.randint(9, (70_000, 1)).float()
    ids = ids.sort().values if in_order else ids
    distinct, sums = sum_terms(Terms(ids, None, None, x), rows, x.dtype, 1)
    expected, groups = ids.unique(return_inverse=True)
    assert torch.equal(distinct[0], expected)
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, groups, x))
    ids[-1] = rows
    assert sum_terms(Terms(ids, None, None, x), rows, x.dtype, 1) is None


@every_float
@pytest.mark.parametrize(("width", "is_weighted"), [(1, True), (20, False)])
def test_sum_terms(dtype, width, is_weighted, threads):
    ids, sources, x = skewed(900, 20_000), torch.randint(50, (20_000,)), torch.randn(50, width).to(dtype)
    weights = torch.randn(20_000).to(dtype) if is_weighted else None
    distinct, sums = sum_terms(Terms(ids, sources, weights, x), 900, dtype, 3)
    terms = x.double()[sources] * (weights[:, None] if is_weighted else 1)
    assert torch.equal(distinct[0], ids.unique())
    close(sums, torch.zeros(900, width).double().index_add(0, ids, terms)[ids.unique()] / 3, dtype)
    for bad in (Terms(ids + 900, sources, weights, x), Terms(ids, sources - 1, weights, x)):
        assert sum_terms(bad, 900, dtype, 1) is None


@pytest.mark.parametrize(("size", "count"), [(0, 0), (4, 0), (1, 5), (700, 1500), (9, 40_000), (9, 70_000)])
@pytest.mark.parametrize("in_order", [False, True])
def test_groupings_of_short_and_long_lists(size, count, in_order):
    ids = skewed(size, count).sort().values if in_order else skewed(size, count)
    axis, lengths = Axis(ids.int(), size, count, ids.device), ids.bincount(minlength=size)
    offsets, order = axis.grouping
    assert offsets.tolist() == [0, *lengths.cumsum(0).tolist()]
    assert axis.longest_group == max(lengths.tolist(), default=0)
    assert axis.in_order == (order is None) == torch.equal(ids, ids.sort().values)
    assert order is None or torch.equal(order.long(), ids.argsort(stable=True))


@pytest.mark.parametrize("columns", [1, 3000, 70_001, 900_000])
def test_threads_share_a_transpose_however_wide(columns, threads):
    ids = torch.stack([skewed(300, 400_000), columns - 1 - skewed(columns, 400_000)])
    a = torch.sparse_coo_tensor(ids, torch.randn(400_000), (300, columns)).coalesce()
    expected = scipy.sparse.csc_array((a.values().numpy(), tuple(a.indices().numpy())), a.shape)
    found = sd.wrap(a.to_sparse_csr()).to_sparse_csc()
    assert found.ccol_indices().tolist() == expected.indptr.tolist()
    assert found.row_indices().tolist() == expected.indices.tolist()
    assert found.values().tolist() == expected.data.tolist()
