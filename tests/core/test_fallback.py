import functools
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch.overrides import has_torch_function_unary

import sparse_dispatch as sd
from sparse_dispatch._core import fallback
from support import close, dense64, message_of, sparse, stored_mask


def test_one_warning_for_each_operation():
    native = sparse(4, 5, kind="csr")
    a = sd.wrap(native).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, _ = a.logcumsumexp(1), torch.logcumsumexp(a, 0)
    assert [w.category for w in caught] == [sd.FallbackWarning]
    assert caught[0].filename == __file__
    assert_expected_inline(
        str(caught[0].message),
        """logcumsumexp: there is no sparse rule for these arguments, so it falls back to a dense copy""",
    )
    close(result, dense64(native).logcumsumexp(1))
    result.sum().backward()
    twin = dense64(native).requires_grad_()
    close(a.grad, torch.autograd.grad(twin.logcumsumexp(1).sum(), twin)[0] * stored_mask(native))


def test_strict_raises_and_ends():
    a = sd.wrap(sparse(4, 5))
    with sd.strict():
        assert_expected_inline(
            message_of(sd.FallbackError, a.logcumsumexp, 1),
            """logcumsumexp: there is no sparse rule for these arguments, and strict() forbids falling back to a dense copy""",
        )
    with pytest.warns(sd.FallbackWarning):
        a.logcumsumexp(1)


def test_a_huge_dense_copy_is_refused():
    a = sd.wrap(torch.sparse_coo_tensor([[0], [0]], [1.0], (200_000, 200_000)))
    assert_expected_inline(
        message_of(sd.FallbackError, a.logcumsumexp, 1),
        """logcumsumexp: there is no sparse rule for these arguments, and a dense copy of shape (200000, 200000) would take 149.0 GiB, above the limit of 2 GiB; call to_dense() yourself if that is what you want""",
    )


def on_autograds_thread(function, depth=70):
    """As on a GPU. On the CPU, autograd moves to a thread of its own once passes nest deeply enough."""

    def hook(_):
        if threading.current_thread() is not threading.main_thread():
            return results.append(function())
        with torch.enable_grad():
            return results.extend(on_autograds_thread(function, depth - 1))

    x, results = torch.ones((), requires_grad=True), []
    assert depth
    x.register_hook(hook)
    (x * 2).backward()
    return results


def test_strict_and_listeners_hold_on_autograds_thread():
    a, heard = sd.wrap(sparse(4, 5)), []

    def refusals():
        with sd.strict():
            pass
        return message_of(sd.FallbackError, a.logcumsumexp, 1)

    with sd.strict():
        with fallback.listening(heard.append):
            on_autograds_thread(lambda: a.logcumsumexp(1))
        (message,) = on_autograds_thread(refusals)
    assert "strict() forbids" in message and heard == [("logcumsumexp", "a dense copy")]
    with pytest.warns(sd.FallbackWarning):
        on_autograds_thread(lambda: a.logcumsumexp(1))


def huge(small):
    small = small.to_sparse()
    return sd.wrap(torch.sparse_coo_tensor(small.indices(), small.values(), (200_000, 200_000)))


@pytest.mark.parametrize("function", [torch.svd_lowrank, functools.partial(torch.pca_lowrank, center=False)])
def test_a_function_written_in_python_runs_through_the_rules(function):
    small = sparse(4, 6, density=0.7, dtype=torch.float64)
    with sd.strict():
        close(function(huge(small), q=6)[1][:4], torch.linalg.svdvals(dense64(small)))


def test_what_falls_back_inside_such_a_function_has_its_name():
    with pytest.warns(sd.FallbackWarning, match="^layer_norm: .* a dense copy"):
        close(F.layer_norm(sd.wrap(a := sparse(4, 5)), [5]), F.layer_norm(dense64(a), [5]))


def test_such_a_function_that_writes_to_its_copy_gets_a_dense_one():
    def doubled_and_raised(x):
        if has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(doubled_and_raised, (x,), x)
        return (2 * x).add_(1)

    with pytest.warns(sd.FallbackWarning, match="doubled_and_raised"):
        close(doubled_and_raised(sd.wrap(a := sparse(4, 5))), 2 * dense64(a) + 1)


def test_stock_is_tried_before_a_dense_copy():
    small = sparse(4, 5)
    with pytest.warns(sd.FallbackWarning, match="native_norm: .* stock sparse tensors"):
        close(torch.native_norm(huge(small)), dense64(small).norm())


def test_but_not_if_it_lacks_the_derivative_that_is_needed():
    a = sd.wrap(small := sparse(4, 5)).requires_grad_()
    with pytest.warns(sd.FallbackWarning):
        torch.ops.aten.threshold_backward(a, a, 0).sum().backward()
    close(a.grad, (dense64(small) > 0).double())


def test_torch_keeps_a_listener_alive_until_its_block_ends():
    def listener(_):
        pass

    before = sys.getrefcount(listener)
    with fallback.listening(listener):
        entry = torch._C._get_obj_in_tls("sparse_dispatch.fallback_listener")
        assert entry[1] is listener and sys.getrefcount(entry) == 3  # torch's, ours and the argument
        del entry
    assert sys.getrefcount(listener) == before
