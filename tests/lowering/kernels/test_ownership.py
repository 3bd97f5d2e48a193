import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels import axis, ownership
from sparse_dispatch.lowering.kernels.axis import Axis
from support import agree, sparse


@pytest.mark.parametrize("rebuild", [lambda t: t, torch.clone], ids=["same tensor", "equal tensor"])
def test_the_transposition_is_made_once(monkeypatch, rebuild):
    sorts, group = [], axis.group_few_ids
    monkeypatch.setattr(axis, "group_few_ids", lambda *args: sorts.append(1) or group(*args))
    native = sparse(21, 23, kind="csr")
    for _ in range(3):
        (sd.wrap(rebuild(native)) @ torch.ones(23, requires_grad=True)).sum().backward()
    assert len(sorts) <= 1


def test_the_cache_is_bounded_and_holds_no_tensor():
    ids = torch.randint(50, (2000,))
    copies = [weakref.ref(ownership.axis_of(ids[i : i + 9], 50, 9, False, "row")) for i in range(1000)]
    assert sum(copy() is not None for copy in copies) <= ownership._MOST_NOTES + 1 + ownership._MOST_RECENT
    storage = weakref.ref(ids.untyped_storage())
    del ids
    gc.collect()
    assert storage() is None
    assert sum(copy() is not None for copy in copies) <= ownership._MOST_RECENT


def test_threads_share_the_cache():
    a, x = sparse(40, 50, kind="messy_coo"), torch.randn(50, 8)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: agree(torch.mm, a, x), range(16)))
    assert all(torch.equal(result, results[0]) for result in results)


def test_what_another_thread_derived_meanwhile_is_kept():
    """A kernel may be reading it."""
    axis, theirs = Axis(None, 2, 2, torch.device("cpu")), object()
    assert axis.derive("key", axis, lambda: [axis.derive("key", axis, lambda: theirs)]) is theirs


def test_owned_indices_are_read_once(monkeypatch):
    a, x = sd.wrap(sparse(21, 23, kind="messy_coo")).coalesce(), torch.randn(23, 400, requires_grad=True)
    uses = [lambda: (a @ x).sum().backward(), lambda: (a * 2).t() @ torch.ones(21, 400), a.is_coalesced]
    for use in uses:
        use()
    monkeypatch.setattr(ownership, "checked_axis", lambda *_: pytest.fail("copied again"))
    monkeypatch.setattr(Axis, "holds", lambda *_: pytest.fail("compared again"))
    assert [use() is None for use in uses] == [True, False, False]


def test_owned_indices_go_without_the_collector():
    gc.disable()
    try:
        a = sd.wrap(sparse(21, 23, kind="csr")) * 2
        (a @ torch.ones(23, 400, requires_grad=True)).sum().backward()
        kept, ownership._recent = weakref.ref(a._pattern.axes()[1]), ()
        del a
        assert kept() is None
    finally:
        gc.enable()


def test_a_copy_from_inference_mode_serves_backward():
    a, x = sd.wrap(sparse(6, 7)), torch.randn(7, 2, requires_grad=True)
    with torch.inference_mode():
        expected = a.sin().to_dense().sum(0)
    (a.sin() @ x).sum().backward()
    torch.testing.assert_close(x.grad[:, 0], expected)
