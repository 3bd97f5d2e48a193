import runpy

import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels import memory
from support import close, dense64, sparse


@pytest.mark.skipif(not memory._has_huge_pages(), reason="needs Linux's transparent huge pages")
@pytest.mark.parametrize(("allowed", "expected_counts"), [(False, [0, 0, 0, 0]), (True, [0, 0, 1, 1])])
def test_an_operand_that_is_read_often_moves_to_huge_pages_if_allowed(monkeypatch, allowed, expected_counts):
    monkeypatch.setattr(memory, "_MOVES_OPERANDS", allowed)
    moves, advise = [], memory._advise
    monkeypatch.setattr(memory, "_LEAST_BYTES", 4 << 20)
    monkeypatch.setattr(memory, "_advise", lambda x, advice: moves.append(advise(x, advice)))
    a, x = sparse(120, 20_000, kind="csr", density=0.035), torch.randn(20_000, 64)
    expected, counts = dense64(a) @ x.double(), []
    for _ in range(4):
        close(sd.wrap(a) @ x, expected)
        counts.append(len(moves))
    assert counts == expected_counts


def test_only_the_variable_allows_it(monkeypatch):
    monkeypatch.delenv("SPARSE_DISPATCH_HUGE_PAGES", raising=False)
    assert not runpy.run_path(memory.__file__)["_MOVES_OPERANDS"]
    monkeypatch.setenv("SPARSE_DISPATCH_HUGE_PAGES", "1")
    assert runpy.run_path(memory.__file__)["_MOVES_OPERANDS"]
