import pytest
import torch

import sparse_dispatch as sd
from sparse_dispatch.lowering.kernels import memory
from support import close, dense64, sparse


@pytest.mark.skipif(not memory._has_huge_pages(), reason="needs Linux's transparent huge pages")
def test_an_operand_moves_to_huge_pages_once_it_has_been_read_often(monkeypatch):
    moves, advise = [], memory._advise
    monkeypatch.setattr(memory, "_LEAST_BYTES", 4 << 20)
    monkeypatch.setattr(memory, "_advise", lambda x, advice: moves.append(advise(x, advice)))
    a, x = sparse(120, 20_000, kind="csr", density=0.035), torch.randn(20_000, 64)
    expected, counts = dense64(a) @ x.double(), []
    for _ in range(4):
        close(sd.wrap(a) @ x, expected)
        counts.append(len(moves))
    assert counts == [0, 0, 1, 1]
