"""The choosing, with a timer that runs each candidate and makes up its time."""

import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels import disk_cache, streams, tuning
from support import close, dense64, message_of, sparse

CPU = torch.device("cpu")


@pytest.fixture
def seconds(monkeypatch, tmp_path):
    """The times of the next trials. One more trial than that raises."""
    pytest.importorskip("triton")
    times = []
    timer = tuning.Timer("fake", lambda run: (run(), times.pop(0))[1])
    monkeypatch.setattr(tuning, "timer_for", lambda device: timer)
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(disk_cache, "folder", lambda: tmp_path)
    monkeypatch.setattr("sparse_dispatch.lowering.kernels.triton.segment_reduce.LEAST_TUNED", 1)
    return times


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


def choose(problem="problem"):
    return tuning.quickest_of(CPU, problem, "abc", lambda candidate: None)


def test_the_quickest_is_kept_on_disk(seconds, tmp_path):
    seconds += [3, 1, 0.99]  # the last wins by no more than noise
    assert choose() == choose() == "b"
    tuning._chosen.clear()
    assert choose() == "b"
    seconds += [3, 2, 1]
    assert choose("another") == "c"
    for file in tmp_path.glob("choices/*"):
        file.write_bytes(b"\xff")
    tuning._chosen.clear()
    seconds += [1, 2, 3]
    assert choose() == "a" and not seconds


def test_nothing_is_timed_while_capturing(seconds, monkeypatch):
    seconds += [2, 1, 3]
    assert choose("earlier") == "b"
    with monkeypatch.context() as patch:
        patch.setattr(streams, "is_capturing", lambda device: True)
        assert (choose("earlier"), choose()) == ("b", "a")
    seconds += [3, 2, 1]
    assert choose() == "c"


@pytest.mark.parametrize("winner", range(4))
@pytest.mark.parametrize(
    "form", [lambda a: a, torch.clone, lambda a: a.clone().t()], ids=["borrowed", "owned", "csc"]
)
def test_each_way_gives_the_product(gpu, seconds, short_pieces, winner, form):
    a, x = form(sd.wrap(sparse(20, 20, kind="csr", density=0.6, device=gpu))), torch.randn(20, 6, device=gpu)
    seconds += [2 - (n == winner) for n in range(4)]
    for product in [a @ x for _ in range(3)]:
        close(product, dense64(a) @ dense64(x))
    assert not seconds and (list(tuning._chosen.values()) == ["'cuSPARSE'"]) == (winner == 3)


def test_stock_never_sees_a_bad_index(interpreted, seconds):
    ids, x = torch.tensor([0, 2]), torch.ones(3, 2)
    a = sd.wrap(torch.sparse_csr_tensor(torch.tensor([0, 2]), ids, torch.ones(2), (1, 3)))
    seconds += [2, 2, 2, 1]
    assert (a @ x).tolist() == [[2, 2]]
    ids[1] = 10**9
    assert "column index is out of range" in message_of(RuntimeError, torch.mm, a, x)


def test_deterministic_algorithms_take_the_default(gpu, seconds, deterministic, monkeypatch):
    a, x = sd.wrap(sparse(9, 9, kind="csr", device=gpu)), torch.randn(9, 4, device=gpu)
    seconds += [2, 2, 2, 1]
    expected = [a @ x for _ in range(3)][-1]
    deterministic()
    monkeypatch.delattr("sparse_dispatch.lowering.kernels.triton.segment_reduce._by_stock")
    close(a @ x, expected.double())


def test_an_update_in_place_happens_once(gpu, seconds):
    table = sd.wrap(torch.nn.Embedding(5, 4, sparse=True).to(gpu))
    ids, expected = torch.tensor([1, 3, 1], device=gpu), dense64(table.weight).clone()
    table(ids).sum().backward()
    seconds += [3, 1, 2]
    sd.optim.SGD(table.parameters(), lr=1).step()
    close(table.weight, expected - torch.tensor([0, 2, 0, 1, 0])[:, None])
    assert not seconds


def test_the_compiler_tunes_on_stand_ins(gpu, seconds):
    from torch._subclasses.fake_tensor import FakeTensorMode

    from sparse_dispatch.lowering.kernels.triton.segment_reduce import Rows, tiles_for, way_for

    seconds += [2, 3, 1]
    with FakeTensorMode():
        ids, x = torch.empty(30, dtype=torch.int32, device=gpu), torch.empty(7, 4, device=gpu)
        assert way_for(Rows(ids, 5, 30, ids, None, None, ids, 0), None, x, x.dtype) == tiles_for(4)[2]
