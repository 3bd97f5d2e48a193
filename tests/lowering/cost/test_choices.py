import pytest
import torch
import torch.nn.functional as F

import sparse_dispatch as sd
from sparse_dispatch._backend import ordering
from sparse_dispatch.lowering.cost import choices
from sparse_dispatch.lowering.kernels.cpu import dense_linear
from sparse_dispatch.lowering.primitives import density
from support import TOLERANCE, sparse


@pytest.fixture
def made():
    found = []
    with choices.listening(lambda choice, _: found.append(choice.chosen)):
        yield found


@pytest.mark.parametrize("itemsize", [4, 8])
def test_regrouping_pays_from_a_width_of_four(itemsize):
    chosen = [choices.regrouping(width, itemsize).chosen for width in (1, 2, 3, 4, 5, 64, 4096)]
    assert chosen == ["scatter"] * 3 + ["regroup"] * 4


def test_the_dense_kernel_never_wins_where_the_model_is_not_asked():
    for side in (128, 1024, dense_linear.MOST_COLUMNS):
        for width in (1, 24, 96, 4096):
            nnz = int(side**2 * choices.LEAST_DENSITY)
            assert density.choose_kernel(side, side, nnz, width, 4).chosen == "sparse"


@pytest.mark.parametrize("kind", ["csr", "messy_coo"])
def test_the_dense_kernel(kind, made, monkeypatch):
    monkeypatch.setattr(dense_linear, "SLAB_ELEMENTS", 100_000)  # several slabs, of rows in two pieces
    native, x = sparse(203, 2051, kind=kind, density=0.9), torch.randn(2051, 96)
    a, expected = sd.wrap(native), native.to_dense().double() @ x.double()
    atol = TOLERANCE[x.dtype] * expected.abs().max().item()
    torch.testing.assert_close((y := a @ x).double(), expected, rtol=0, atol=atol)
    bias = torch.randn(203)
    torch.testing.assert_close(
        F.linear(x.t().contiguous(), a, bias).double(), expected.t() + bias, rtol=0, atol=atol
    )
    assert made == ["dense"]  # a layer's own kernel is as quick at any density
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(a @ x, y)
    finally:
        torch.set_num_threads(threads)


def test_the_dense_kernel_with_an_epilogue(made):
    a, x, bias = sparse(300, 400, kind="csr", density=0.95), torch.randn(400, 96), torch.randn(96)
    epilogue = "t0 = add(acc, x0); t1 = relu(t0); return t1"
    (y,) = torch.ops.sparse_dispatch.fused_segment_reduce(
        a.crow_indices(), a.col_indices(), "csr", a.values(), x, 300, epilogue, [bias], ["float32"]
    )
    assert made == ["dense"]
    torch.testing.assert_close(
        y.double(), (a.to_dense().double() @ x.double() + bias).relu(), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_absent_entry_times_nan_is_zero_at_any_density(bad, made):
    native, x = sparse(300, 400, kind="csr", density=0.95), torch.randn(400, 96)
    x[7, 5] = bad
    assert torch.equal((sd.wrap(native) @ x)[:, 5].isfinite(), native.to_dense()[:, 7] == 0)
    assert made == ["sparse"]


ORDERS = [
    (lambda a, x, w: (a @ x) @ w, lambda a, x, w: ordering.dense_first(a, x, w, None)),
    (lambda a, x, w: a @ (x @ w), ordering.sparse_first),
]


@pytest.mark.parametrize("kind", ["csr", "csc", "messy_coo"])
@pytest.mark.parametrize(("written", "reordered"), ORDERS)
def test_either_order_treats_nan_alike(written, reordered, kind):
    full = sparse(6, 7, kind=kind).to_dense()
    full[2], full[:, 3] = 0, 0
    a = sd.wrap(full.to_sparse(layout=sparse(2, 2, kind=kind).layout))
    x, w = torch.randn(7, 8), torch.randn(8, 8, requires_grad=True)
    x[3] = torch.nan  # which no entry reads
    assert torch.autograd.grad(reordered(a, x, w).sum(), w)[0].isfinite().all()
    w.detach()[1, 4] = torch.nan
    torch.testing.assert_close(reordered(a, x, w), written(a, x, w), equal_nan=True)


@pytest.mark.parametrize(
    ("f", "inputs", "outputs", "chosen"),
    [
        (lambda a, x, w, b: F.linear(torch.sparse.mm(a, x), w, b), 128, 8, ordering.DENSE_FIRST),
        (lambda a, x, w, b: a @ F.linear(x, w) + b, 8, 128, ordering.SPARSE_FIRST),
    ],
)
def test_the_backend_reorders(f, inputs, outputs, chosen, made, monkeypatch, fresh_compiler):
    from sparse_dispatch._backend import inductor

    monkeypatch.setattr(
        inductor, "compile_with_passes", lambda *args: inductor.compile_without_kernels(*args[:2])
    )
    compiled = sd.compile(f, fullgraph=True)
    for share in (0.05, 0.0001):  # the second would choose otherwise, but must not compile again
        a = sparse(1500, 1400, kind="csr", density=share)
        dense = [
            torch.randn(shape, requires_grad=True) for shape in ((1400, inputs), (outputs, inputs), outputs)
        ]
        exact = [t.detach().double().requires_grad_() for t in dense]
        y, expected = compiled(a, *dense), f(a.to_dense().double(), *exact)
        seed = torch.randn_like(y)
        grads, wanted = (
            torch.autograd.grad(y, dense, seed),
            torch.autograd.grad(expected, exact, seed.double()),
        )
        for ours, theirs in zip((y, *grads), (expected, *wanted), strict=True):
            torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())
    assert made == [chosen]
