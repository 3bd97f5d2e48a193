"""`torch.func`, and derivatives of derivatives."""

import pytest
import torch
from torch.func import functional_call, grad, grad_and_value, hessian, jacrev, vjp, vmap

import sparse_dispatch as sd
from support import close, dense64, every_kind, in_layout, sparse, stored_mask


@pytest.fixture(autouse=True)
def strict():
    with sd.strict():
        yield


def loss(a, x):
    return ((a * x).tanh() @ x).sin().sum() + (a @ a.mT).square().sum() + (a.amax(0) + (a + x)[0]).sum()


@every_kind
def test_grad_of_either_argument(kind):
    a, x = sd.wrap(sparse(4, 6, kind=kind, dtype=torch.float64)).coalesce() * 1, torch.randn(6).double()
    (by_a, by_x), value = grad_and_value(loss, (0, 1))(a, x)
    expected, expected_value = grad_and_value(loss, (0, 1))(dense64(a), x)
    assert by_a.layout == a.layout
    close(by_a, expected[0] * stored_mask(a))
    close(by_x, expected[1])
    close(value, expected_value)
    close(grad(lambda x, *, a: loss(a, x))(x, a=a), expected[1])


@every_kind
def test_per_sample_gradients(kind):
    a, xs = sd.wrap(sparse(4, 6, kind=kind, dtype=torch.float64)), torch.randn(3, 6).double()
    per_sample = vmap(grad(loss, (0, 1)), (None, 0))
    (by_a, by_x), expected = per_sample(a, xs), per_sample(dense64(a), xs)
    close(by_a, expected[0] * stored_mask(a))
    close(by_x, expected[1])


@every_kind
def test_vjp_with_a_sparse_result(kind):
    a, x, cotangent = sd.wrap(sparse(4, 6, kind=kind)), torch.randn(6), torch.randn(6, 4)
    result, pull_back = vjp(lambda a, x: (a * x).t(), a, x)
    close(result, (dense64(a) * x).t())
    for given in (cotangent, cotangent.to_sparse_csr()):
        by_a, by_x = pull_back(given)
        close(by_a, cotangent.t() * x * stored_mask(a))
        close(by_x, (cotangent.t() * dense64(a)).sum(0))


def test_vmap_over_a_sparse_batch():
    a, xs = sd.wrap(sparse(4, 3, 6)), torch.randn(3, 6)
    products, scaled = vmap(lambda a, x: (a @ x, a * x), (1, 0), (1, 0))(a, xs)
    close(products, (dense64(a) * xs).sum(2))
    close(scaled, (dense64(a) * xs).transpose(0, 1))


def test_autograd_reaches_through_a_transform():
    a, xs = sd.wrap(sparse(4, 6, kind="csr")).requires_grad_(), torch.randn(3, 6)
    twin = dense64(a).requires_grad_()
    for m in (a, twin):
        vmap(grad(lambda x, m=m: (m @ x).sin().sum()))(xs.to(m.dtype)).square().sum().backward()
    close(a.grad, twin.grad * stored_mask(a))


def test_jacrev_and_a_module():
    model = torch.nn.Linear(6, 4)
    model.weight = torch.nn.Parameter(sparse(4, 6, kind="bsr"))
    model, x = sd.wrap(model), torch.randn(6)
    close(jacrev(model)(x), model.weight)
    grads = grad(lambda p: functional_call(model, p, x).sum())(dict(model.named_parameters()))
    close(grads["weight"], x * stored_mask(model.weight))


def test_gradcheck_takes_a_native_tensor():
    a, x = sparse(4, 6, kind="csr", dtype=torch.float64).requires_grad_(), torch.randn(6, 2).double()
    assert torch.autograd.gradcheck(lambda a: sd.wrap(a) @ x, [a], masked=True)


def test_a_pattern_made_inside_a_transform_works_outside():
    a = sd.wrap(sparse(4, 6, kind="csr"))
    result, _ = vjp(lambda a: a.flip(0), a)
    close(result.to_sparse_csc() + (result + a), 2 * dense64(a).flip(0) + dense64(a))


def test_hessian():
    def function(m):
        return lambda x: ((m * x) @ x).sin().sum()

    a, x = sd.wrap(sparse(4, 6, kind="csr", dtype=torch.float64)), torch.randn(6).double()
    close(hessian(function(a))(x), hessian(function(dense64(a)))(x))


def test_dense_transforms_still_compile(fresh_compiler):
    sd.wrap(sparse(2, 2))
    xs = torch.randn(3, 4)
    function = torch.compile(vmap(grad(lambda x: x.sin().sum())), backend="aot_eager", fullgraph=True)
    close(function(xs), xs.cos())


@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: a @ x,
        lambda a, x: (a @ a.mT) @ x,
        lambda a, x: torch.sparse.softmax(a * x[0, 0], 1) @ x,
        lambda a, x: torch.linalg.solve(a + 9 * torch.eye(4).to_sparse(), x),
        lambda a, x: torch.sparse.sampled_addmm(a, x, x.t()),
        lambda a, x: torch.stack([a, a.t()]).expand(2, 2, 4, 4)[1, :, 1:].norm(dim=(0, 1)) @ x,
    ],
)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csc, torch.sparse_bsr], ids=str)
def test_double_backward(function, layout):
    ids = torch.tensor([[0, 3, 1, 0, 2, 3], [0, 1, 1, 0, 3, 2]])

    def of_values(values, x):
        return function(in_layout(torch.sparse_coo_tensor(ids, values, (4, 4)), layout), x).to_dense()

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(6,), (4, 2)]]
    assert torch.autograd.gradgradcheck(of_values, inputs, fast_mode=True)
