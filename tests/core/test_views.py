import copy
import warnings

import pytest
import torch

import sparse_dispatch as sd
from support import agree, close, dense64, every_kind, every_layout, in_layout, message_of, sparse

VIEWS = {
    "t": lambda a: a.t(),
    "flat": lambda a: a.view(-1),
    "of_a_view": lambda a: a.view(2, 2, 6).permute(2, 0, 1)[None],
    "whole": lambda a: a[...].conj(),
}
every_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@every_kind
@every_view
def test_writes_arrive_both_ways_with_their_gradients(kind, view):
    def function(a, b, scale):
        a = a * 1
        kept = view(a)
        view(a).mul_(scale).add_(view(b))
        a.add_(b).tanh_()
        return kept * view(a)

    agree(function, sparse(4, 6, kind=kind), sparse(4, 6), torch.randn(()))


@every_kind
@every_view
def test_a_write_keeps_the_layout_and_reaches_detached_aliases(kind, view):
    native, b = sparse(4, 6, kind=kind), sparse(4, 6)
    a = sd.wrap(native.clone())
    alias = view(a).detach()
    torch.add(view(a), view(sd.wrap(b)), out=view(a.data))
    close(a, dense64(native) + dense64(b))
    close(alias, view(dense64(a)))
    alias.zero_()
    assert a.layout == native.layout and a._nnz() == 0


def test_a_view_that_cannot_share_its_values_follows_them():
    native = sparse(2, 3, 4, 4, density=1)
    a = in_layout(native, torch.sparse_csr)
    view = a.transpose(0, 1)
    a.values().mul_(2)
    close(view, 2 * dense64(native).transpose(0, 1))
    pattern = a._pattern
    view.mul_(3)
    close(a, 6 * dense64(native))
    assert a._pattern.same_as(pattern)


def test_views_of_a_complex_tensor():
    a = sd.wrap(sparse(3, 4, dtype=torch.complex64))
    twin = dense64(a)
    for x in (a, twin):
        x.mH.mul_(2j)
        x.real.mul_(3)
    assert "write to the tensor itself" in message_of(NotImplementedError, a.imag.zero_)
    close(a, twin)


def test_a_kept_view_of_a_parameter_follows_its_pattern():
    w = torch.nn.Parameter(sd.wrap(torch.eye(3).to_sparse_csr()))
    view = w.t()
    with torch.no_grad():
        w[0, 2] = 5
    (view @ torch.ones(3)).sum().backward()
    close(w.grad, dense64(w) != 0)


def test_a_change_of_shape_in_place_keeps_the_views():
    a, b = sd.wrap(sparse(3, 4)), sparse(4, 3)
    twin, view = dense64(a), a.view(-1)
    a.t_().add_(b)
    close(view, (twin + dense64(b).t()).flatten())


def test_steps_do_not_pile_up():
    a = sd.wrap(sparse(3, 4))
    for _ in range(5):
        a = a.t()
    assert len(a._contents._steps) == 1


@every_layout
def test_copies_and_conversions_are_not_views(layout):
    a = in_layout(sparse(4, 6), layout)
    before = dense64(a)
    for other in (
        copy.deepcopy(a.t()),
        a.sparse_mask(a),
        *(in_layout(a, to) for to in (torch.sparse_coo, torch.sparse_csr)),
    ):
        if other is not a:
            other.mul_(2)
    close(a, before)


def test_refused_writes_change_nothing():
    native, scale = sparse(3, 4, kind="csr"), torch.tensor(2.0, requires_grad=True)
    leaf, plain = sd.wrap(native.clone()).requires_grad_(), sd.wrap(native.clone())
    a = leaf * 1
    with torch.no_grad():
        blind = a.t()
    assert "a view of a leaf" in message_of(RuntimeError, leaf.t().mul_, 2)
    assert "taken under no_grad" in message_of(RuntimeError, blind.mul_, 2)
    assert "result is dense" in message_of(RuntimeError, a.t().add_, 1)
    assert "modified inplace" in message_of(RuntimeError, a.values().mul_, 3)
    assert "modified inplace" in message_of(RuntimeError, plain.values().mul_, scale)
    for x in (leaf, a, plain):
        close(x, native)


def test_values_may_be_written_where_no_history_is_missed():
    w = torch.nn.Parameter(sd.wrap(torch.eye(3).to_sparse_csr()))
    kept = w.values()
    with torch.no_grad():
        w.values().mul_(2)
    w.detach().values().mul_(3)
    kept.square().sum().backward()
    close(w.grad, 12 * torch.eye(3))


LOST = [
    lambda a: a[1].mul_(3),
    lambda a: a[0].__setitem__(1, 9),
    lambda a: a.diagonal().zero_(),
    lambda a: a[1:3].t().mul_(2).add_(a[:2].t()),
    lambda a: a.chunk(2)[0].zero_(),
]


@pytest.mark.parametrize("write", LOST)
def test_a_write_to_a_dropped_slice_warns(write):
    native = sparse(4, 6, kind="csr")
    a = sd.wrap(native.clone())
    with pytest.warns(UserWarning, match=r"a\[\.\.\.\] = x") as caught:
        write(a)
    assert [w.filename for w in caught] == [__file__]
    close(a, native)


def test_a_slice_that_is_read_does_not_warn():
    a = sd.wrap(sparse(4, 6, kind="csr"))
    twin = dense64(a)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        close(a[1].mul_(3), 3 * twin[1])
        a[2] *= 3
        a[1].clone().zero_()
    twin[2] *= 3
    close(a, twin)
    assert not caught
