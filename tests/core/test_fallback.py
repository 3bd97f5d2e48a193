import threading
import warnings

import pytest
import torch
from expecttest import assert_expected_inline

import sparse_dispatch as sd
from sparse_dispatch._core import fallback
from support import close, dense64, message_of, sparse, stored_mask


def test_one_warning_for_each_operation():
    native = sparse(4, 5, kind="csr")
    a = sd.wrap(native).requires_grad_()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result, _ = a.cumsum(1), torch.cumsum(a, 0)
    assert [w.category for w in caught] == [sd.FallbackWarning]
    assert caught[0].filename == __file__
    assert_expected_inline(
        str(caught[0].message),
        """cumsum: there is no sparse rule for these arguments, so it falls back to a dense copy""",
    )
    close(result, dense64(native).cumsum(1))
    result.sum().backward()
    close(a.grad, torch.arange(5.0, 0, -1) * stored_mask(native))


def test_strict_raises_and_ends():
    a = sd.wrap(sparse(4, 5))
    with sd.strict():
        assert_expected_inline(
            message_of(sd.FallbackError, a.cumsum, 1),
            """cumsum: there is no sparse rule for these arguments, and strict() forbids falling back to a dense copy""",
        )
    with pytest.warns(sd.FallbackWarning):
        a.cumsum(1)


def test_a_huge_dense_copy_is_refused():
    a = sd.wrap(torch.sparse_coo_tensor([[0], [0]], [1.0], (200_000, 200_000)))
    assert_expected_inline(
        message_of(sd.FallbackError, a.cumsum, 1),
        """cumsum: there is no sparse rule for these arguments, and a dense copy of shape (200000, 200000) would take 149.0 GiB, above the limit of 2 GiB; call to_dense() yourself if that is what you want""",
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
        return message_of(sd.FallbackError, a.cumsum, 1)

    with sd.strict():
        with fallback.listening(heard.append):
            on_autograds_thread(lambda: a.cumsum(1))
        (message,) = on_autograds_thread(refusals)
    assert "strict() forbids" in message and heard == [("cumsum", "a dense copy")]
    with pytest.warns(sd.FallbackWarning):
        on_autograds_thread(lambda: a.cumsum(1))
