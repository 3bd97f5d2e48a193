"""The short ways give what the rules do, and step aside for all that they do not cover."""

import pytest
import scipy.sparse
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import sparse_dispatch as sd
from support import agree, close, dense64, every_float, message_of, sparse


def prepared(kind, x):
    a = sd.wrap(sparse(30, 40, kind=kind, dtype=x.dtype))
    for _ in range(3):
        a @ x
    assert any(a._pattern.prepared_calls.values())
    return a


@every_float
@pytest.mark.parametrize("kind", ["csr", "csc", "messy_coo"])
@pytest.mark.parametrize("shape", [(40,), (40, 200)], ids=str)
def test_a_prepared_call_follows_its_operands(kind, shape, dtype):
    x = torch.randn(shape).to(dtype).requires_grad_()
    a = prepared(kind, x)
    for change in (lambda: None, lambda: a.mul_(2), lambda: a._pattern.indices[kind != "csc"].fill_(3)):
        change()
        y, twin = a @ x, dense64(x).requires_grad_()
        close(y, expected := dense64(a) @ twin)
        grad = torch.randn_like(y)
        close(torch.autograd.grad(y, x, grad)[0], torch.autograd.grad(expected, twin, grad.double())[0])


def test_a_prepared_call_notices_what_differs():
    x = torch.randn(40, 8)
    a, wide = prepared("csr", x), x.double()
    for other in (x.t().contiguous().t(), torch._neg_view(x), torch.nn.Parameter(x), x[:1].expand(40, 8)):
        close(a @ other, dense64(a) @ other.double())
    assert "different dtypes" in message_of(ValueError, torch.mm, a, wide)
    assert (a @ x.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert (a @ x).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        a @ x
    with torch.profiler.profile() as profile:
        a @ x
    assert counter.get_total_flops() and any("segment_reduce" in event.name for event in profile.events())
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(a @ forward_ad.make_dual(x, x)).tangent, dense64(a) @ wide)
    close(torch.vmap(lambda x: a @ x)(torch.stack([x, x]))[1], dense64(a) @ wide)
    a.requires_grad_()
    with torch.no_grad():
        a @ x, a @ x
    assert (a @ x).requires_grad


def test_a_prepared_call_has_a_second_derivative():
    x = torch.randn(40, 2, dtype=torch.float64, requires_grad=True)
    a = prepared("csr", x)
    assert torch.autograd.gradgradcheck(lambda x: (a @ x).sin(), x, fast_mode=True)


def banded(size, offsets, dtype=torch.float64):
    bands = [torch.randn(size - abs(offset)).double().numpy() for offset in offsets]
    a = scipy.sparse.diags_array(bands, offsets=offsets).tolil()
    a[size // 2, ::2], a[size // 3] = 1, 0  # a long row and an empty one
    return sd.wrap(a.tocsr()).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offsets", [(-1, 0), (-50, -1, 0, 1, 50), range(-3, 4), range(-13, 14)], ids=len)
def test_stencils(offsets, dtype):
    a, x = banded(9001, list(offsets), dtype), torch.randn(9001).to(dtype)
    close(y := a @ x, torch.from_numpy(sd.to_scipy(a.double()) @ x.double().numpy()))
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads % 3 + 1)
        assert torch.equal(a @ x, y)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("damage", ["ids", "band", "offset", "negative offset"])
def test_a_damaged_stencil_raises(damage):
    a = banded(999, [-50, -1, 0, 1, 50])
    offsets, ids = a.crow_indices(), a.col_indices()
    if damage == "band":
        ids += 10_000  # which leaves it banded
    else:
        (ids if damage == "ids" else offsets)[800:808] += -(10**6) if damage == "negative offset" else 10**6
    assert message_of(ValueError, torch.mv, a, torch.ones(999).double())


@pytest.fixture
def corpus():
    """Only its first ten rows are valid."""
    native = sparse(60, 5000, kind="csr", density=0.1)
    a, expected = sd.wrap(native), dense64(native)
    native.col_indices()[native.crow_indices()[10] :] = -1
    return a, expected


def test_a_call_reads_only_the_rows_that_it_touches(corpus):
    (a, expected), rows = corpus, torch.tensor([7, 2, 7])
    query = torch.zeros(2, 60).index_fill(1, rows, 1.5).to_sparse_csr()
    close((sd.wrap(query) @ a).to_dense(), dense64(query) @ expected)
    for q in (query.to_sparse_coo(), query.to_sparse_csc(), query.to_dense()[0].to_sparse()):
        close(sd.wrap(q) @ a, dense64(q) @ expected)
        close(a.t() @ sd.wrap(q).t(), (dense64(q) @ expected).t())
    for key in (
        rows,
        rows.int(),
        slice(2, 8),
        3,
        (rows, slice(9)),
        (rows, rows),
        (rows[:, None], rows),
        (rows, 4),
    ):
        close(a[key], expected[key])
    close(a.t()[rows, rows - 60], expected.t()[rows, rows - 60])
    assert "out of range" in message_of(IndexError, lambda: a[rows + 10])
    assert "out of range" in message_of(
        IndexError, lambda: sd.wrap(query.to_dense().roll(10).to_sparse_csr()) @ a
    )
    assert "out of range" in message_of(IndexError, a.to_dense)


@pytest.mark.parametrize("columns", [1, 70, 300_000])
@pytest.mark.parametrize("density", [0, 0.3])
def test_queries(columns, density):
    a, b = (
        sparse(3, 12, kind="messy_csr", density=density + 0.01),
        sparse(12, columns, kind="messy_csr", density=0.3),
    )
    close(product := sd.wrap(a) @ sd.wrap(b), dense64(a) @ dense64(b))
    assert sd.wrap(sd.unwrap(product)).is_coalesced()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [20, 5000])
def test_the_gradient_of_a_few_rows_of_a_wide_matrix(dtype, rows):
    ids, values = (
        torch.randint(200_000, (rows,)).index_fill(0, torch.arange(0, rows, 2), 7),
        torch.randn(rows).to(dtype),
    )
    a = sd.wrap(torch.sparse_csr_tensor(torch.arange(rows + 1), ids, values, (rows, 200_000)))
    weight, grad = torch.randn(200_000).to(dtype).requires_grad_(), torch.randn(rows).to(dtype)
    (a[torch.arange(rows)] @ weight).backward(grad)
    close(weight.grad, torch.zeros(200_000).double().index_add(0, ids, values.double() * grad.double()))


@pytest.mark.parametrize("kind", ["coo", "messy_csr", "csc", "bsr"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_gradients_of_a_query_and_its_corpus(kind, dtype):
    query, corpus = (
        sparse(4, 300, kind=kind, density=0.02, dtype=dtype),
        sparse(300, 6, kind="messy_csr", dtype=dtype),
    )
    agree(torch.mm, query, corpus, sparse_result=True)
    agree(lambda a, b: b.t() @ a.t(), query, corpus, sparse_result=True)
    assert (sd.wrap(query) @ corpus).layout == query.layout


@every_float
@pytest.mark.parametrize("shape", [(8,), (30, 8), (30, 1)], ids=str)
def test_a_product_plus_a_term(dtype, shape):
    a = sd.wrap(sparse(30, 40, kind="csr", dtype=dtype))
    term, x = torch.randn(shape).to(dtype), torch.randn(40, 8).to(dtype)
    agree(lambda term, x: torch.addmm(term, a, x), term, x, oracle=lambda term, x: term + dense64(a) @ x)
