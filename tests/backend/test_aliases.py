import warnings

import pytest
import torch

import sparse_dispatch as sd
from lowered import without_inductor
from support import agree, close, compiled, dense64, sparse


@pytest.fixture(autouse=True)
def _lowered(fresh_compiler):
    with without_inductor():
        yield


NATIVE = {
    "coo.t": ("coo", lambda a: a.t()),
    "coo.T": ("coo", lambda a: a.T),
    "coo.unsqueeze": ("coo", lambda a: a.unsqueeze(0)),
    "coo.to_csr": ("coo", lambda a: a.to_sparse_csr()),
    "coo.coalesce": ("coo", lambda a: a.coalesce()),
    "coo.built": ("coo", lambda a: torch.sparse_coo_tensor(a.indices(), a.values(), a.shape)),
    "csr.t": ("csr", lambda a: a.t()),
    "csr.transpose_nothing": ("csr", lambda a: a.transpose(0, 0)),
    "csr.to_coo": ("csr", lambda a: a.to_sparse_coo()),
    "bsc.mT": ("bsc", lambda a: a.mT),
}


@pytest.mark.parametrize(("kind", "derive"), NATIVE.values(), ids=NATIVE)
def test_a_native_input_changes_as_in_eager_mode(kind, derive):
    def function(a):
        b = derive(a)
        b *= 0.5
        return b.to_dense()

    a = sparse(4, 6, kind=kind)
    eager = a.clone()
    close(compiled(function)(a), function(eager))
    close(a, eager)


@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_writes_through_views_have_their_gradients(kind):
    def function(a, b, scale):
        a = a * 1
        flat = a.view(-1)
        a.t().mul_(scale).add_(b.t())
        return flat * 2

    agree(compiled(function), sparse(4, 6, kind=kind), sparse(4, 6), torch.randn(()), oracle=function)


def test_a_write_through_values_has_its_gradient():
    def function(a):
        a = (a * 1).mul_(2)
        a.values().mul_(3)
        return a

    agree(compiled(function), sparse(4, 6, kind="csr"), oracle=lambda a: 6 * a)


def test_a_write_to_a_view_of_an_input_arrives():
    a = sd.wrap(sparse(2, 3, 4, 4)).to_sparse_csr()
    before, outside = dense64(a), a.transpose(0, 1)  # which has values of its own
    compiled(lambda a: a.transpose(0, 1).mul_(2).sum())(a)
    compiled(lambda view: view.mT.mul_(3).sum())(outside)
    close(a, 6 * before)
    close(outside, 6 * before.transpose(0, 1))


def test_results_stay_views_of_inputs_and_of_each_other():
    a, b = sd.wrap(sparse(4, 6)), sparse(6, 4)
    twin = dense64(a)
    view, same, new, flat = compiled(
        lambda a: (a.t(), a.mul_(2), c := a * 1, c.view(a.numel())), dynamic=True
    )(a)
    view.add_(b), flat.zero_()
    assert same is a and new._nnz() == 0
    close(a, 2 * twin + dense64(b).t())


def test_inputs_that_are_views_of_each_other():
    function = compiled(lambda a, b: a.mul_(2).sum() + b.sum())
    a = sd.wrap(torch.eye(3).to_sparse_csr())
    assert function(a, a.t().clone()) == 6 + 3
    assert function(a, a.t()) == 12 + 12


def test_a_view_is_written_to_across_a_graph_break():
    def function(a, b):
        view = a.t()
        view[0] = 1
        torch._dynamo.graph_break()
        view += b
        return a.sum(0)

    a, b = sd.wrap(sparse(4, 6, kind="csr")), sparse(6, 4)
    twin = dense64(a)
    close(compiled(function, fullgraph=False)(a, b), function(twin, dense64(b)))
    close(a, twin)


@pytest.mark.parametrize("kind", ["csr", "messy_coo", "bsc"])
def test_an_input_gets_its_new_pattern_after_the_call(kind):
    def function(a, x):
        a.t()[1] = x
        return a.fill_diagonal_(2).sum(0)

    a, x = sd.wrap(sparse(4, 6, kind=kind)), torch.randn(4)
    twin, view = dense64(a), a.view(-1)
    close(compiled(function)(a, x), function(twin, x.double()))
    close(view, twin.flatten())
    pattern = a._pattern
    compiled(function)(a, -x), function(twin, -x.double())
    close(a, twin)
    assert a._pattern.same_as(pattern)


def test_a_write_to_a_dropped_slice_warns():
    def lost(a):
        a[1].mul_(3)
        return a.sum()

    a = sd.wrap(sparse(4, 6, kind="csr"))
    with pytest.warns(UserWarning, match=r"a\[\.\.\.\] = x"):
        compiled(lost)(a)
    with pytest.warns(UserWarning, match=r"a\[\.\.\.\] = x"):
        compiled(lambda a: a[1])(a).zero_()
    with warnings.catch_warnings(record=True) as caught:
        compiled(lambda a: a[1].mul_(3).sum())(a)
    assert not [w for w in caught if "a[...]" in str(w.message)]
