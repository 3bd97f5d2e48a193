"""See Note [The device decides]."""

import gc
import threading

import pytest
import torch

from gpu_path import captured, never_waiting
from sparse_dispatch.lowering.kernels import groupings, streams
from sparse_dispatch.lowering.kernels.axis import axis_of
from sparse_dispatch.lowering.kernels.hints import Hints
from sparse_dispatch.lowering.torch_internals import watching_operators


@pytest.fixture(autouse=True)
def short_lists_are_remembered(monkeypatch):
    monkeypatch.setattr(groupings, "LEAST_REMEMBERED", 1)
    monkeypatch.setattr(groupings, "_memos", Hints(8))
    monkeypatch.setattr(groupings, "_in_graphs", set())


def grouping(ids, size):
    return axis_of(ids, size, len(ids), False, "row").grouping


def check(found, ids, size):
    assert torch.equal(found.order.long(), ids.argsort(stable=True))
    assert torch.equal(found.offsets.long().diff(), ids.bincount(minlength=size)) and found.offsets[0] == 0


@pytest.mark.parametrize(("size", "nnz"), [(1, 1), (2, 129), (32, 300), (33, 128), (1500, 700)])
def test_ids_changed_behind_the_version_counter(gpu, size, nnz):
    ids = torch.randint(size, (nnz,), device=gpu)
    for new in (ids.clone(), ids.clone(), ids.flip(0), torch.cat([ids[:-1], (ids[-1:] + 1) % size])):
        ids.data.copy_(new)
        with never_waiting(gpu):
            found = grouping(ids, size)
        check(found, new, size)
    assert [memo.uses for memo in groupings._memos.newest_first()] == [3]


@pytest.mark.parametrize(("programs", "nnz"), [(2, 700), (512, 2200)])
def test_the_sort_with_long_shares_and_with_many(gpu, monkeypatch, programs, nnz):
    monkeypatch.setattr("sparse_dispatch.lowering.kernels.triton.regroup._MOST_PROGRAMS", programs)
    ids = torch.zeros(nnz, dtype=torch.int32, device=gpu)
    grouping(ids, 20)
    ids.data.copy_(torch.rand(nnz) ** 4 * 20)
    check(grouping(ids, 20), ids, 20)


def test_equal_ids_are_not_sorted_again(gpu):
    ids = torch.randint(9, (50,), device=gpu)
    grouping(ids, 9)
    (memo,) = groupings._memos.newest_first()
    memo.order.fill_(7)  # no sort would give this
    assert grouping(ids, 9).order.tolist() == [7] * 50


def test_a_memo_is_renewed_and_goes_with_its_ids(gpu, monkeypatch):
    monkeypatch.setattr(groupings, "_MOST_USES", 1)
    ids = torch.randint(9, (50,), device=gpu)
    grouping(ids, 9)
    ids.data.copy_(ids.flip(0))
    for _ in range(2):
        check(grouping(ids, 9), ids, 9)
    assert torch.equal(groupings._memos.newest_first()[0].ids.long(), ids)
    del ids
    gc.collect()
    assert groupings._memos.newest_first() == []


def test_a_graph_is_captured_on_copies_and_replayed_with_other_ids(gpu):
    row, col, other = torch.randint(9, (3, 50), device=gpu)
    for ids in (row, col, row):
        grouping(ids, 9)
    static = row.clone()
    found, replay = captured(gpu, lambda: grouping(static, 9))
    assert len(groupings._in_graphs) == 2
    assert len(groupings._memos.newest_first()) == 2  # what a capture allocates must not outlive it
    for ids in (row, other, col, other):
        static.copy_(ids)
        replay()
        check(found, ids, 9)


def test_lasting_copies_are_allocated_by_another_thread():
    ours = []

    def note(name, arguments, call):
        ours.append((name, threading.get_ident()))
        return call()

    x = torch.arange(5)
    with watching_operators(note):
        (copy,) = streams.lasting_copies([x])
    assert torch.equal(copy, x) and ours == [("copy_", threading.get_ident())]
